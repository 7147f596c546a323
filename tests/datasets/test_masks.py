import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from endolens.core.errors import FileError
from endolens.datasets.folder import open_dataset
from endolens.datasets.formats.masks import read_target

RED, GREEN = (255, 0, 0), (0, 255, 0)


def read_mask(path, labels=()):
    return read_target(path, labels).mask


def paint_mask(mask, target, background=0, dtype=np.uint8):
    return np.where(mask[..., None] if np.ndim(target) else mask, target, background).astype(dtype)


def make_palette_image(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def add_border(mask, level):
    return np.maximum(paint_mask(mask, 255), cv2.dilate(paint_mask(mask, level), np.ones((3, 3), np.uint8)))


def add_artefact(mask):
    """As in ClinicDB: a solid patch of 11 with a noisy edge."""
    grey = np.zeros(mask.shape, np.uint8)
    grey[60:, :50], grey[60, :6] = 11, (8, 9, 13, 15, 44, 80)
    return np.where(mask, np.uint8(255), grey)


ENCODINGS = {
    "0-1.png": lambda m: paint_mask(m, 1),
    "0-255.png": lambda m: paint_mask(m, 255),
    "0-255.bmp": lambda m: paint_mask(m, 255),
    "bits.png": Image.fromarray,
    "bits.tif": Image.fromarray,
    "grey.jpg": lambda m: paint_mask(m, 255),
    "rgb.jpg": lambda m: paint_mask(m, (255, 255, 255)),
    "limited-range.jpg": lambda m: paint_mask(m, 235, 16),
    "lossy.webp": lambda m: paint_mask(m, 255),
    "rim-64.png": lambda m: add_border(m, 64),
    "rim-128.png": lambda m: add_border(m, 128),
    "blurred.png": lambda m: cv2.GaussianBlur(paint_mask(m, 255), (3, 3), 0.6),
    "blurred-16.png": lambda m: cv2.GaussianBlur(paint_mask(m, 65535, dtype=np.uint16), (3, 3), 0.6),
    "blurred-float.tif": lambda m: cv2.GaussianBlur(paint_mask(m, 1, dtype=np.float32), (3, 3), 0.6),
    "artefact.tif": add_artefact,
    "voc.png": lambda m: make_palette_image(m, [(0, 0, 0), (128, 0, 0)]),
    "white-first.png": lambda m: make_palette_image(~m, [(255, 255, 255), (0, 0, 0)]),
    "viridis.png": lambda m: make_palette_image(m, [(68, 1, 84), (253, 231, 37)]),
    "all-black-palette.png": lambda m: make_palette_image(m, [(0, 0, 0), (0, 0, 0)]),
    "grey.gif": lambda m: paint_mask(m, 255),
    "red.gif": lambda m: paint_mask(m, RED),
    "rgb.png": lambda m: paint_mask(m, (255, 255, 255)),
    "rgb-1.png": lambda m: paint_mask(m, (1, 1, 1)),
    "blue.png": lambda m: paint_mask(m, (0, 0, 1)),
    "cmyk.tif": lambda m: Image.fromarray(paint_mask(m, (255, 255, 255))).convert("CMYK"),
    "16-1.png": lambda m: paint_mask(m, 1, dtype=np.uint16),
    "16-255.tif": lambda m: paint_mask(m, 255, dtype=np.uint16),
    "16-65535.png": lambda m: paint_mask(m, 65535, dtype=np.uint16),
    "32.tif": lambda m: paint_mask(m, 70000, dtype=np.int32),
    "float.tif": lambda m: paint_mask(m, 1, dtype=np.float32),
    "opaque.png": lambda m: paint_mask(m, (255, 255, 255, 255), (0, 0, 0, 255)),
    "alpha-black.png": lambda m: paint_mask(m, (0, 0, 0, 255)),
    "alpha-white.png": lambda m: paint_mask(m, (255, 255, 255, 255), (255, 255, 255, 0)),
    "alpha-grey.png": lambda m: paint_mask(m, (0, 255)),
    "alpha-wash.png": lambda m: paint_mask(m, (*RED, 100)),
    "alpha-unused.png": lambda m: paint_mask(m, (255, 255, 255, 0)),
    "cut-out.png": lambda m: np.dstack(
        [np.random.default_rng(0).integers(0, 99, (96, 128, 3), "u1"), paint_mask(m, 255)]
    ),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_exact_mask(name, ellipse, save_image):
    assert np.array_equal(read_mask(save_image(name, ENCODINGS[name](ellipse))), ellipse)


@pytest.mark.parametrize("level", [1, 65535])
def test_sixteen_bit_colour(level, ellipse, tmp_path):
    cv2.imwrite(tmp_path / "m.png", paint_mask(ellipse, (level,) * 3, dtype=np.uint16))
    assert np.array_equal(read_mask(tmp_path / "m.png"), ellipse)


@pytest.mark.parametrize("quality", [20, 50, 95])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_jpeg_noise_is_thresholded_at_128_after_reencoding(quality, suffix, ellipse, save_image):
    path = save_image("m.jpg", ellipse, quality=quality)
    grey = np.asarray(Image.open(path))
    target = read_target(path if suffix == "jpg" else save_image("m.png", grey))
    assert np.array_equal(target.mask, grey > 128)
    assert target.values == ("255",)


@pytest.mark.parametrize("max_level", [1, 2, 4, 9, 20])
def test_faint_noise_is_empty(max_level, save_image):
    noise = np.random.default_rng(max_level).integers(0, max_level + 1, (200, 300), np.uint8)
    assert not read_mask(save_image("m.jpg", noise, quality=95)).any()


@pytest.mark.parametrize("name", ["m.png", "m.gif", "m.jpg"])
def test_full_empty_and_tiny(name, save_image):
    mask = np.zeros((64, 64), bool)
    assert not read_mask(save_image(name, mask)).any()
    assert read_mask(save_image(name, ~mask)).all()
    mask[30:33, 30:33] = True
    assert np.array_equal(read_mask(save_image(name, mask)), mask)


@pytest.mark.parametrize(
    ("name", "first", "second", "labels", "tolerance"),
    [
        ("m.png", 1, 2, ("1", "2"), 0),
        ("m.png", 1, 255, ("1", "255"), 0),
        ("m.png", 128, 255, ("128", "255"), 0),
        ("m.png", RED, GREEN, ("red", "green"), 0),
        ("m.gif", (128, 0, 0), (0, 128, 0), ("#800000", "#008000"), 0),
        ("m.jpg", 128, 255, ("128", "255"), 5),
        ("m.jpg", RED, GREEN, ("red", "green"), 30),
    ],
)
def test_classes(name, first, second, labels, tolerance, ellipse, save_image):
    other = np.zeros_like(ellipse)
    other[50:90, 60:110] = True
    other &= ~ellipse
    path = save_image(name, paint_mask(ellipse, first) + paint_mask(other, second), quality=90)
    assert set(read_target(path).values) == set(labels)
    for selected, expected in (
        ((), ellipse | other),
        (labels[:1], ellipse),
        (labels[1:], other),
        (labels, ellipse | other),
    ):
        assert (read_mask(path, selected) != expected).sum() <= tolerance


@pytest.mark.parametrize("label", ["2", "0,128,0", "#008000"])
def test_palette_class_by_index_or_colour(label, ellipse, save_image):
    indices = ellipse * 2
    indices[80:] = 1
    assert np.array_equal(
        read_mask(save_image("m.png", make_palette_image(indices, [0, 0, 0, 128, 0, 0, 0, 128, 0])), [label]), ellipse
    )


@pytest.mark.parametrize("name", ["m.png", "m.jpg"])
def test_black_on_white(name, ellipse, save_image):
    assert np.array_equal(read_mask(save_image(name, ~ellipse), ["0"]), ellipse)


def test_ambiguous_masks_are_rejected(ellipse, save_image, make_frame):
    no_black = save_image("m.png", paint_mask(ellipse, 2, 1))
    assert np.array_equal(read_mask(no_black, ["2"]), ellipse)
    large = ellipse.repeat(4, 0).repeat(4, 1)
    causes = {
        "give --label: 1, 2": no_black,
        "corrupted": save_image("faint.jpg", paint_mask(large, 1), quality=95),
        "photograph": save_image("photo.jpg", make_frame()),
        "negative": save_image("negative.tif", paint_mask(ellipse, 1, -1, np.int32)),
        "several pages": save_image("pages.tif", ellipse, save_all=True, append_images=[Image.fromarray(~ellipse)]),
    }
    for cause, path in causes.items():
        with pytest.raises(FileError, match=cause):
            read_mask(path)


def test_kvasir_masks_are_above_128(real_data_directory):
    for sample in open_dataset(real_data_directory / "test/kvasir").samples:
        assert np.array_equal(sample.read_mask(), np.asarray(Image.open(sample.annotation.path).convert("L")) > 128)


def test_masks_as_published(real_data_directory):
    samples = {sample.name: sample for sample in open_dataset(real_data_directory / "other/as-published").samples}
    assert [sample.read_target().values for sample in samples.values()] == [("red",), ("255",), ("255",), ("255",)]
    assert np.array_equal(
        samples["clinicdb_1"].read()[1], read_mask(real_data_directory / "train/clinicdb/masks/1.png")
    )
    assert np.array_equal(samples["colondb_1"].read()[1], read_mask(real_data_directory / "test/colondb/masks/1.png"))


deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=300)
shapes = st.tuples(st.integers(1, 12), st.integers(1, 12))


@pytest.fixture(scope="module")
def mask_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("masks")


@deterministic
@given(arrays(bool, shapes), st.integers(1, 65535), st.sampled_from(["m.png", "m.tif"]))
def test_any_two_valued_mask_is_exact(mask_directory, mask, level, name):
    Image.fromarray(paint_mask(mask, level, dtype=np.min_scalar_type(level))).save(mask_directory / name)
    assert np.array_equal(read_mask(mask_directory / name), mask)


@deterministic
@given(
    arrays(np.uint8, st.tuples(st.integers(1, 6), st.integers(1, 6), st.just(4))),
    st.sampled_from([1, 12]),
    st.sampled_from(
        [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")]
        + [("TIFF", mode) for mode in ("L", "F", "I", "CMYK", "RGBA")]
        + [("JPEG", "L"), ("JPEG", "RGB"), ("GIF", "P"), ("BMP", "P"), ("WEBP", "RGBA")]
    ),
    st.lists(st.sampled_from(["0", "1", "255", "red", "999,0,0", "9999999999", "polyp"]), max_size=2),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=2),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupted_file_gives_mask_or_error(mask_directory, pixels, zoom, encoding, labels, corruptions):
    image = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    file = io.BytesIO()
    intermediate_mode = {("PNG", "I;16"): "L", ("BMP", "P"): "RGB"}.get(encoding, "RGBA")
    image.convert(intermediate_mode).convert(encoding[1]).save(file, encoding[0])
    content = bytearray(file.getvalue())
    for offset, byte in corruptions:
        content[offset % len(content)] = byte
    (mask_directory / "m").write_bytes(content)
    try:
        mask = read_mask(mask_directory / "m", labels)
    except FileError as error:
        assert error.path == mask_directory / "m"
    else:
        assert mask.dtype == bool
        assert corruptions or mask.shape == image.size[::-1]
