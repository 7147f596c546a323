"""DICOM files as scanners and converters write them, with headers that contradict their pixel data."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from clips import compute_mae, write_dicom
from PIL import Image
from pydicom import uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset, write_file_meta_info
from pydicom.pixels import convert_color_space

from endolens.core.errors import FileError
from endolens.media.sources import MediaKind, detect_media_kind, open_clip, read_still


@pytest.fixture
def pixels(scene):
    return np.ascontiguousarray(scene.polyp[150:246, 300:428])


def encode_jpeg(pixels, markers, subsampling=0):
    """`markers` is "jfif", "adobe" or "none" for YCbCr samples, and the same after "rgb-" for RGB samples."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=98, subsampling=subsampling, keep_rgb="rgb" in markers)
    data = file.getvalue()
    body = data[4 + int.from_bytes(data[4:6]) :]  # without the JFIF or Adobe segment
    if markers in ("rgb-none", "rgb-jfif"):
        body = body.replace(b"R\x11\0G\x11\0B\x11\0", b"\1\x11\0\2\x11\0\3\x11\0").replace(
            b"R\0G\0B\0", b"\1\0\2\0\3\0", 1
        )
    adobe, jfif = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0", b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
    segments = {"jfif": jfif, "rgb-jfif": jfif, "adobe": adobe + b"\1", "rgb-adobe": adobe + b"\0"}
    return b"\xff\xd8" + segments.get(markers, b"") + body


def read_frames(path):
    with open_clip(path) as clip:
        return [frame.buffer.rgb for frame in clip], clip.decode_error


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize(
    ("markers", "subsampling"),
    [("jfif", 0), ("jfif", 2), ("adobe", 0), ("adobe", 1), ("none", 0), ("none", 2), ("rgb-adobe", 0), ("rgb-ids", 0)],
)
def test_jpeg_colors_are_independent_of_the_header(tmp_path, pixels, planar, photometric, markers, subsampling):
    fields = {"PhotometricInterpretation": photometric, "PlanarConfiguration": planar}
    fragments = [encode_jpeg(pixels, markers, subsampling)]
    path = write_dicom(tmp_path / "a.dcm", [pixels], syntax=uid.JPEGBaseline8Bit, fragments=fragments, **fields)
    assert compute_mae(read_still(path), pixels) < 2


@pytest.mark.parametrize("markers", ["rgb-none", "rgb-jfif"])
def test_rgb_jpeg_without_an_rgb_marker(tmp_path, pixels, markers):
    fragments = [encode_jpeg(pixels, markers)]
    path = write_dicom(tmp_path / "a.dcm", [pixels], syntax=uid.JPEGBaseline8Bit, fragments=fragments)
    assert compute_mae(read_still(path), pixels) < 2


CODECS = {
    "lossless": (uid.JPEGLosslessSV1, lambda array: imagecodecs.jpeg8_encode(array, lossless=True)),
    "jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "j2k": (uid.JPEG2000Lossless, lambda array: imagecodecs.jpeg2k_encode(array, codecformat="j2k", mct=False)),
    "htj2k": (uid.HTJ2KLossless, lambda array: imagecodecs.htj2k_encode(array, reversible=True)),
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("bit_depth", [8, 12])
def test_lossless_codecs(tmp_path, pixels, codec, bit_depth):
    syntax, encode = CODECS[codec]
    stored = pixels if bit_depth == 8 else (pixels * (4095 / 255)).round().astype(np.uint16)
    frames = [stored, stored[::-1].copy()]
    fields = {"BitsStored": bit_depth, "PlanarConfiguration": 1}
    path = write_dicom(tmp_path / "a", frames, syntax=syntax, fragments=[bytes(encode(a)) for a in frames], **fields)
    assert np.array_equal(read_frames(path)[0], [pixels, pixels[::-1]])


@pytest.mark.parametrize(("photometric", "has_transform"), [("YBR_RCT", True), ("YBR_FULL", True), ("YBR_FULL", False)])
def test_jpeg_2000_is_converted_to_rgb_once(tmp_path, pixels, photometric, has_transform):
    stored = pixels if has_transform else convert_color_space(pixels, "RGB", "YBR_FULL")
    fragments = [bytes(imagecodecs.jpeg2k_encode(stored, codecformat="j2k", mct=has_transform))]
    fields = {"PhotometricInterpretation": photometric}
    path = write_dicom(tmp_path / "a", [pixels], syntax=uid.JPEG2000Lossless, fragments=fragments, **fields)
    assert compute_mae(read_still(path), pixels) < 1


@pytest.mark.parametrize("has_meta", [True, False])
@pytest.mark.parametrize("is_implicit", [True, False])
@pytest.mark.parametrize("prefix", [b"", b"DICM", bytes(128) + b"DICM"], ids=["bare", "magic", "preamble"])
@pytest.mark.parametrize("is_jpeg", [True, False])
def test_missing_preamble_and_mislabelled_vr(tmp_path, pixels, has_meta, is_implicit, prefix, is_jpeg):
    encoding = {"syntax": uid.JPEGBaseline8Bit, "fragments": [encode_jpeg(pixels, "jfif")]} if is_jpeg else {}
    dataset, file = pydicom.dcmread(write_dicom(tmp_path / "a", [pixels], **encoding)), DicomBytesIO()
    if has_meta:
        write_file_meta_info(file, dataset.file_meta)
    file.is_little_endian, file.is_implicit_VR = True, is_implicit
    write_dataset(file, dataset)
    (path := tmp_path / "IM0001").write_bytes(prefix + file.getvalue())
    assert detect_media_kind(path) is MediaKind.STILL
    assert compute_mae(read_still(path), pixels) < 2


def test_deflated_frames(tmp_path, pixels, monkeypatch):
    path = write_dicom(tmp_path / "a.jpg", [pixels, pixels[::-1]], syntax=uid.DeflatedExplicitVRLittleEndian)
    assert np.array_equal(read_frames(path)[0], [pixels, pixels[::-1]])
    monkeypatch.setattr("endolens.media.dicom.reader.MAX_INFLATED_BYTES", pixels.size)
    with pytest.raises(FileError, match="limit"):
        read_frames(path)


def test_planar_native_frames(tmp_path, pixels):
    fields = {"PlanarConfiguration": 1, "PixelData": pixels.transpose(2, 0, 1).tobytes()}
    assert np.array_equal(read_still(write_dicom(tmp_path / "a", [pixels], **fields)), pixels)


def test_ten_bit_color_declared_as_sixteen(tmp_path, pixels):
    assert compute_mae(read_still(write_dicom(tmp_path / "a", [pixels.astype(np.uint16) * 4])), pixels) < 1


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint16, 0), (np.uint16, 9000), (np.int16, -1000)])
@pytest.mark.parametrize("window", [{}, {"WindowCenter": "", "WindowWidth": ""}])
def test_gray_without_a_window_spans_the_range_of_all_frames(tmp_path, dtype, offset, window):
    ramp = np.tile(np.arange(256), (4, 1))
    frames = [(values * 2 + offset).astype(dtype) for values in (ramp // 4, ramp)]
    fields = {"PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": int(offset < 0), **window}
    dark, bright = read_frames(write_dicom(tmp_path / "a", frames, **fields))[0]
    assert np.array_equal(dark[..., 0], ramp // 4) and np.array_equal(bright[..., 0], ramp)


def test_window_applies_after_the_rescale(tmp_path):
    fields = {"PhotometricInterpretation": "MONOCHROME2", "RescaleSlope": 2, "RescaleIntercept": -100}
    path = write_dicom(
        tmp_path / "a", [np.uint16([[0, 60, 900, 0]])], WindowCenter=[50, 7], WindowWidth=[100, 9], **fields
    )
    assert read_still(path)[0, :3, 0].tolist() == [0, 51, 255]


def test_truncated_jpeg_frame_is_reported(tmp_path, pixels):
    fragments = [encode_jpeg(pixels, "jfif")] * 3
    path = write_dicom(tmp_path / "a", [pixels] * 3, syntax=uid.JPEGBaseline8Bit, fragments=fragments)
    path.write_bytes(path.read_bytes()[: -len(fragments[0]) // 2])
    frames, decode_error = read_frames(path)
    assert len(frames) < 3 and "cut short" in decode_error


def test_codestream_far_larger_than_its_header_is_refused(tmp_path, pixels):
    fragments = [encode_jpeg(pixels, "jfif")]
    with pytest.raises(FileError, match="damaged"):
        read_still(write_dicom(tmp_path / "a", [pixels[:8, :8]], syntax=uid.JPEGBaseline8Bit, fragments=fragments))
