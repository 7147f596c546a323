"""Stills of more than 8 bits, multi-page and animated files, HEIC, and files whose suffix says nothing."""

import io
import zipfile

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from clips import compute_mae, write_dicom, write_video
from PIL import Image

from endolens.core.errors import FileError
from endolens.datasets.folder import open_dataset
from endolens.media.images import encode_image, read_image
from endolens.media.sources import MediaKind, detect_media_kind, open_clip, read_still
from endolens.workflows.predict.jobs import find_jobs


@pytest.fixture
def frames(scene):
    return [np.ascontiguousarray(scene.polyp[150:246, 300 + 30 * i : 428 + 30 * i]) for i in range(3)]


def read_clip(path):
    assert detect_media_kind(path) is MediaKind.VIDEO
    with open_clip(path) as clip:
        frames = list(clip)
    return [frame.buffer.rgb for frame in frames], [frame.time_s for frame in frames], clip.decode_error


def scale_to_depth(pixels, bit_depth):
    return (pixels * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm", ".jp2"])
@pytest.mark.parametrize("is_gray", [False, True])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_samples_in_the_low_bits_of_sixteen(tmp_path, frames, suffix, is_gray, bit_depth):
    expected = frames[0][..., [0, 0, 0]] if is_gray else frames[0]
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    for stored in (scale_to_depth(expected, bit_depth), expected.astype(np.uint16) << (bit_depth - 8)):
        cv2.imwrite(str(tmp_path / f"a{suffix}"), stored[..., 0] if is_gray else stored[..., ::-1], options)
        assert compute_mae(read_image(tmp_path / f"a{suffix}"), expected) < 1


@pytest.mark.parametrize("alpha", [1023, 65535])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_alpha_does_not_set_the_bit_depth(tmp_path, frames, alpha, suffix):
    stored = np.dstack([scale_to_depth(frames[0], 10)[..., ::-1], np.full((96, 128), alpha, np.uint16)])
    cv2.imwrite(str(tmp_path / f"a{suffix}"), stored)
    assert np.array_equal(read_image(tmp_path / f"a{suffix}"), frames[0])


@pytest.mark.parametrize(
    ("bit_depth", "options"),
    [(16, {}), (12, {"extratags": [(281, "H", 1, 4095)]}), (16, {"byteorder": ">", "compression": "lzw"})],
)
def test_a_dark_frame_of_known_depth_stays_dark(tmp_path, frames, bit_depth, options):
    tifffile.imwrite(tmp_path / "a.tif", scale_to_depth(frames[0] // 8, bit_depth), photometric="rgb", **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), frames[0] // 8)


@pytest.mark.parametrize("is_gray", [False, True])
def test_deep_tiff_is_rotated_once(tmp_path, frames, is_gray):
    expected = frames[0][..., [0, 0, 0]] if is_gray else frames[0]
    stored = scale_to_depth(np.rot90(expected), 12)
    options = {"photometric": "minisblack"} if is_gray else {"photometric": "rgb", "planarconfig": "separate"}
    stored = stored[..., 0] if is_gray else stored.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(274, "H", 1, 6)], **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "WEBP", "PNG", "AVIF", "MPO"])
@pytest.mark.parametrize("has_suffix", [True, False])
def test_every_page_and_frame_is_read(tmp_path, frames, image_format, has_suffix):
    path = tmp_path / f"a{'.' + image_format.lower() if has_suffix else ''}"
    first, *rest = map(Image.fromarray, frames)
    options = {} if image_format == "TIFF" else {"duration": [100, 300, 50], "quality": 95}
    first.save(path, image_format, save_all=True, append_images=rest, **options)
    images, times_s, decode_error = read_clip(path)
    assert max(compute_mae(*pair) for pair in zip(images, frames, strict=True)) < 3 and not decode_error
    assert times_s == pytest.approx([0, 0.04, 0.08] if image_format in ("TIFF", "MPO") else [0, 0.1, 0.4])
    with pytest.raises(FileError, match="several pages or frames"):
        read_image(path)


def test_apng_default_image_is_not_a_frame(tmp_path, frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, default_image=True, duration=50)
    assert np.array_equal(read_clip(tmp_path / "a.png")[0], frames[1:])


def test_thumbnails_and_gain_maps_are_not_frames(tmp_path, frames):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(frames[0][::4, ::4], photometric="rgb", subfiletype=1)
        tiff.write(frames[0], photometric="rgb")
    gain_map = Image.fromarray(frames[0][::2, ::2, 0])
    Image.fromarray(frames[0]).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[gain_map], quality=95)
    for path in tmp_path.iterdir():
        assert detect_media_kind(path) is MediaKind.STILL and compute_mae(read_still(path), frames[0]) < 2


def test_pages_have_one_size_and_bit_depth(tmp_path, frames):
    pages = [frames[0] // 8, frames[1].repeat(2, 0).repeat(2, 1)]
    for page in pages:
        tifffile.imwrite(tmp_path / "a.tif", scale_to_depth(page, 12), photometric="rgb", append=True)
    images = read_clip(tmp_path / "a.tif")[0]
    assert np.array_equal(images[0], pages[0]) and compute_mae(images[1], frames[1]) < 1


@pytest.mark.parametrize("suffix", [".tif", ".png", ".gif"])
def test_truncated_sequence_keeps_its_first_frames(tmp_path, frames, suffix):
    first, *rest = map(Image.fromarray, frames)
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 5 // 6])
    images, _, decode_error = read_clip(path)
    assert len(images) == 2 and "frame 2" in decode_error


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg", "a"])
@pytest.mark.parametrize("options", [{}, {"tile_size": 64}])
def test_heic_is_decoded_upright(tmp_path, frames, name, options):
    image = Image.fromarray(np.rot90(frames[0]))
    (exif := image.getexif())[0x0112] = 6
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(
        tmp_path / name, quality=95, exif=exif.tobytes(), **options
    )
    assert detect_media_kind(tmp_path / name) is MediaKind.STILL
    assert compute_mae(read_still(tmp_path / name), frames[0]) < 3


def test_only_sidecars_are_skipped_without_a_warning(tmp_path, frames, caplog):
    jpeg = encode_image(frames[0], ".jpg")
    stills = {"IMG1": jpeg, "b.dat": encode_image(frames[0], ".png"), "c.dcm": jpeg, "d.jxl": b"\xff\x0a\0\0"}
    stills["e.avi"] = write_dicom(io.BytesIO(), frames[:1]).getvalue()
    videos = {"f.bin": jpeg * 3}
    for suffix in (".mp4", ".mkv", ".ts", ".h264"):
        videos[f"video{suffix}.1"] = (path := write_video(tmp_path / f"a{suffix}", frames)).read_bytes()
        path.unlink()
    sidecars = {
        "a.json": b"{}",
        "a.txt": "P1 böhm".encode("utf-16"),
        "b.txt": b"P1 BM",
        "Thumbs.db": b"\0\1",
        "empty": b"",
    }
    unread = {"report.pdf": b"%PDF-1.4\n" + jpeg, "scan.raw": frames[0].tobytes() + b"\0", "plot.svg": b"<svg/>"}
    for name, content in (stills | videos | sidecars | unread).items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "frames.zip", "w") as archive:
        archive.writestr("a.jpg", jpeg)
    jobs = find_jobs([tmp_path], tmp_path / "output", lambda _: False)
    assert {job.source: job.kind for job in jobs} == dict.fromkeys(stills, "still") | dict.fromkeys(videos, "video")
    assert {record.args[0].name for record in caplog.records} == {*unread, "frames.zip"}
    assert [len(read_clip(tmp_path / name)[0]) for name in videos] == [3] * len(videos)
    assert all(compute_mae(read_still(tmp_path / name), frames[0]) < 2 for name in stills.keys() - {"d.jxl"})
    with pytest.raises(FileError, match="jxl format is not supported"):
        read_still(tmp_path / "d.jxl")


def test_dataset_names_the_files_that_it_skips(tmp_path, frames):
    (directory := tmp_path / "polyp-free").mkdir()
    Image.fromarray(frames[0]).save(directory / "a.png")
    write_dicom(directory / "b.dcm", frames[:1])
    (directory / "a.json").write_text("{}")
    assert open_dataset(directory).notes[-1] == "skipped 1 files without an image suffix: b.dcm"
