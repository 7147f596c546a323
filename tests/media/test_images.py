import io
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from clips import compute_mae
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from endolens.core.errors import FileError
from endolens.media.images import encode_image, read_image


@pytest.fixture
def pixels(scene):
    return scene.polyp[150:270, 300:460]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tif"), ("P", "gif"), ("RGB", "bmp")]
)
def test_color_modes_decode_to_the_same_pixels(tmp_path, pixels, mode, suffix):
    image = Image.fromarray(pixels)
    stored = image.quantize() if mode == "P" else image.convert(mode)
    stored.save(tmp_path / f"a.{suffix}", quality=98)
    assert compute_mae(read_image(tmp_path / f"a.{suffix}"), np.asarray(stored.convert("RGB"))) < 2


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_gray_is_scaled_and_not_clipped(tmp_path, pixels, suffix, dtype):
    gray = pixels[..., 1]
    Image.fromarray(gray.astype(dtype) * (257 if dtype == np.uint16 else 1)).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}"), np.dstack([gray] * 3))


def test_sixteen_bit_color(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels.astype(np.uint16) * 257, photometric="rgb")
    assert np.array_equal(read_image(tmp_path / "a.tif"), pixels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied_once(tmp_path, pixels, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / f"a.{suffix}", exif=exif, quality=98)
    assert compute_mae(read_image(tmp_path / f"a.{suffix}"), pixels) < 2


def test_color_tiff_tagged_as_gray_keeps_its_color(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    assert np.array_equal(read_image(tmp_path / "a.tif"), pixels)


def test_importing_media_adds_no_warning_filter():
    code = (
        "import warnings, av, cv2, PIL.Image; before = list(warnings.filters);"
        "import endolens.media, endolens.media.video.capture; assert warnings.filters == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_published_files_are_red(real_data_directory):
    for path in (real_data_directory / "other/as-published/images").iterdir():
        red, green, _ = read_image(path).mean(axis=(0, 1))
        assert red > 1.15 * green, path


@pytest.mark.parametrize("shape", [(1, 1), (1, 7, 3), (33, 18), (33, 18, 3)])
def test_png_is_exact(shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)[::-1, ::-1]
    data = encode_image(noise, ".png")
    Image.open(io.BytesIO(data)).verify()
    assert np.array_equal(Image.open(io.BytesIO(data)), noise)


@pytest.mark.filterwarnings("ignore")
def test_huge_image_is_refused_from_its_header(tmp_path, pixels):
    png = bytearray(encode_image(pixels, ".png"))
    for size in (10_001, 60_000):
        png[16:24] = struct.pack(">II", size, size)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        (tmp_path / "a.png").write_bytes(png)
        with pytest.raises(FileError, match="100 megapixels"):
            read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
@pytest.mark.filterwarnings("ignore")
def test_truncated_image_is_an_error(tmp_path, pixels, suffix):
    data = encode_image(pixels, suffix)
    (tmp_path / f"a{suffix}").write_bytes(data[: len(data) // 2])
    with pytest.raises(FileError, match=f"a{suffix}"):
        read_image(tmp_path / f"a{suffix}")


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from([".jpg", ".png", ".tif", ".bmp"]), st.dictionaries(st.integers(0, 400), st.integers(0, 255)))
def test_damaged_bytes_give_an_image_or_a_known_error(tmp_path_factory, suffix, damage):
    data = bytearray(encode_image(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8), suffix))
    for offset, value in damage.items():
        data[offset % len(data)] = value
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    path.write_bytes(data)
    try:
        assert read_image(path).shape[2] == 3
    except FileError as error:
        assert error.path == path
        assert re.search(
            r"^the image is damaged \(.+\)|header is damaged|megapixels|no pixels|TIFF|several pages", error.cause
        )


@pytest.mark.filterwarnings("ignore")
def test_tiff_with_a_corrupt_lzw_stream_is_an_error(tmp_path):
    """imagecodecs 2026.1.1 segfaults on it. An invalid tag makes Pillow reject the file, so that tifffile reads it."""
    data = bytearray(encode_image(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8), ".tif"))
    for offset, value in {9: 84, 79: 230, 261: 180, 275: 135}.items():  # two bytes of the stream, and two of tags
        data[offset] = value
    (path := tmp_path / "a.tif").write_bytes(data)
    with pytest.raises(FileError, match="TIFF cannot be read"):
        read_image(path)


@pytest.mark.parametrize("options", [{}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}])
def test_jpeg_pixels_equal_those_of_pillow(tmp_path, pixels, options):
    Image.fromarray(pixels[:-1, :-3]).save(tmp_path / "a.jpg", **options)
    assert np.array_equal(read_image(tmp_path / "a.jpg"), np.asarray(Image.open(tmp_path / "a.jpg")))


@pytest.mark.parametrize("index", [np.s_[::2, ::3], np.s_[:1, :1], np.s_[:1, :1, 0], np.s_[..., 0]])
def test_any_array_view_is_encoded_as_jpeg(pixels, index):
    assert compute_mae(np.asarray(Image.open(io.BytesIO(encode_image(pixels[index], ".jpg")))), pixels[index]) < 4
