import numpy as np
import pytest
from clips import compute_mae, write_dicom, write_video
from pydicom import uid
from pydicom.pixels import convert_color_space

from endolens.core.errors import FileError
from endolens.media.images import encode_image
from endolens.media.sources import MediaKind, detect_media_kind, open_clip, read_still


@pytest.fixture
def frames(scene):
    return [np.ascontiguousarray(scene.polyp[150:246, 300 + 8 * i : 428 + 8 * i]) for i in range(6)]


def check_clip(path, frames, times):
    assert detect_media_kind(path) is MediaKind.VIDEO
    with open_clip(path) as clip:
        decoded = list(clip)
    assert not clip.decode_error
    assert [frame.time_s for frame in decoded] == pytest.approx(times, abs=1e-3)
    assert max(compute_mae(frame.buffer.rgb, pixels) for frame, pixels in zip(decoded, frames, strict=True)) < 3


@pytest.mark.parametrize("name", ["a.dcm", "IM0001", "1.2.840.1234.5"])
def test_still_under_any_name(tmp_path, frames, name):
    path = write_dicom(tmp_path / name, frames[:1])
    assert detect_media_kind(path) is MediaKind.STILL
    assert np.array_equal(read_still(path), frames[0])


def test_ybr_is_converted_once(tmp_path, frames):
    ybr = [convert_color_space(pixels, "RGB", "YBR_FULL") for pixels in frames]
    path = write_dicom(tmp_path / "a", ybr, PhotometricInterpretation="YBR_FULL", FrameTime=50)
    check_clip(path, frames, np.arange(6) * 0.05)


def test_jpeg_frames_with_their_own_intervals(tmp_path, frames):
    path = write_dicom(
        tmp_path / "a.dcm",
        frames,
        syntax=uid.JPEGBaseline8Bit,
        fragments=[encode_image(pixels, ".jpg") for pixels in frames],
        PhotometricInterpretation="YBR_FULL_422",
        FrameTimeVector=[0, 40, 40, 100, 20, 40],
    )
    check_clip(path, frames, [0, 0.04, 0.08, 0.18, 0.2, 0.24])


@pytest.mark.parametrize(
    ("name", "codec", "syntax"),
    [("v.mp4", "libx264", uid.MPEG4HP41), ("v.h264", "libx264", uid.MPEG4HP41), ("v.mpg", "mpeg2video", uid.MPEG2MPML)],
)
def test_mpeg_inside_dicom(tmp_path, frames, name, codec, syntax):
    stream = write_video(tmp_path / name, frames, codec=codec, rate=50).read_bytes()
    path = write_dicom(tmp_path / "a", frames, syntax=syntax, fragments=[stream[:1000], stream[1000:]], CineRate=50)
    check_clip(path, frames, np.arange(6) / 50)


def test_twelve_bit_inverted_gray(tmp_path, frames):
    gray = frames[0][..., 1]
    stored = (4095 - gray * (4095 / 255)).round().astype(np.uint16)
    path = write_dicom(tmp_path / "a", [stored], PhotometricInterpretation="MONOCHROME1", BitsStored=12, HighBit=11)
    assert np.array_equal(read_still(path)[..., 0], gray)


def test_multi_frame_cut_short(tmp_path, frames):
    path = write_dicom(tmp_path / "a.dcm", frames)
    path.write_bytes(path.read_bytes()[: -2 * frames[0].size - 10])
    with open_clip(path) as clip:
        assert len(list(clip)) == 3
    assert "cut short" in clip.decode_error


def test_damaged_file_error_contains_no_patient_name(tmp_path, frames):
    path = write_dicom(tmp_path / "a.dcm", frames[:1])
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(FileError, match="damaged") as error:
        read_still(path)
    assert "zzyzx" not in str(error.value).lower()
