import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pycocotools.coco import COCO

from endolens.core.errors import FileError, UsageError
from endolens.datasets import DatasetError, check_datasets, open_dataset, open_datasets
from endolens.datasets.formats.masks import read_target
from endolens.datasets.labels import parse_classes, split_classes
from endolens.results.coco_writer import create_region_annotation, open_coco_writer

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
VOC_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[0, 0, 0] * 252, 224, 224, 192]


@pytest.fixture
def rectangle(ellipse):
    """A mask that overlaps `ellipse`."""
    mask = np.zeros_like(ellipse)
    mask[40:90, 50:110] = True
    return mask


@pytest.fixture
def class_directories(tmp_path, save_image, make_frame, ellipse, rectangle):
    """Frame a has two overlapping classes, b has one, and c has none."""
    for name in "abc":
        save_image(f"set/images/{name}.png", make_frame())
    for name, mask in {"masks_BE/a": ellipse, "masks_polyp/a": rectangle, "masks_polyp/b": rectangle}.items():
        save_image(f"set/{name}.png", mask)
    return tmp_path / "set"


def make_palette_image(indices):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(VOC_PALETTE)
    return image


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, {}),
        ("BE, polyp", {"BE": ("BE",), "polyp": ("polyp",)}),
        ("1,2,3", {"1": ("1",), "2": ("2",), "3": ("3",)}),
        ("a=1,b=2,3", {"a": ("1",), "b": ("2",), "3": ("3",)}),
        ("a=128,0,0,b=0, 128, 0,c=#000080", {"a": ("128,0,0",), "b": ("0, 128, 0",), "c": ("#000080",)}),
        ("(128,0,0),red", {"(128,0,0)": ("(128,0,0)",), "red": ("red",)}),
        ('"polyp, flat",é="x, y=z"', {"polyp, flat": ("polyp, flat",), "é": ("x, y=z",)}),
        (["tool=2", "tool=3,a"], {"tool": ("2", "3"), "a": ("a",)}),
    ],
)
def test_option_text_is_parsed(text, expected):
    assert parse_classes(split_classes(text)) == expected


@pytest.mark.parametrize("text", ["", ",", "a=", "=1", "a,a", "a,A", "255,0,0"])
def test_invalid_option_text_is_rejected(text):
    with pytest.raises(UsageError, match="--classes"):
        parse_classes(split_classes(text))


def test_conflicting_arguments_are_rejected(class_directories):
    with pytest.raises(UsageError, match="not both"):
        open_dataset(class_directories, ["BE"], classes=["polyp"])
    with pytest.raises(UsageError, match="both --classes and --ignore-label"):
        open_dataset(class_directories, classes=["a=polyp"], ignore_labels=["Polyp"])


def test_class_directories_give_overlapping_planes(class_directories, ellipse, rectangle):
    dataset = open_dataset(class_directories, classes=["polyp", "Barrett's=be"])
    empty = np.zeros_like(ellipse)
    assert dataset.class_names == ("polyp", "Barrett's")
    expected = [[rectangle, ellipse], [rectangle, empty], [empty, empty]]
    assert np.array_equal([sample.read().mask for sample in dataset.samples], expected)
    survey = check_datasets([dataset])
    assert "set: frames per class: polyp (2), Barrett's (1)" in survey.notes
    assert [sample.name for sample in survey.empty] == ["c"]


def test_class_directories_merge_and_ignore(class_directories, ellipse, rectangle):
    assert np.array_equal(open_dataset(class_directories, ["BE", "polyp"]).samples[0].read_mask(), ellipse | rectangle)
    target = open_dataset(class_directories, classes=["BE"], ignore_labels=["polyp"]).samples[0].read_target()
    assert np.array_equal(target.mask, [ellipse & ~rectangle])
    assert np.array_equal(target.ignored, rectangle)


@pytest.mark.parametrize("classes", [[], ["polpy"], ["BE", "polpy"]])
@pytest.mark.parametrize("defer_problems", [False, True])
def test_missing_or_misspelt_class_lists_the_directories(class_directories, classes, defer_problems):
    with pytest.raises(DatasetError, match=r"--classes.*BE, polyp"):
        datasets = open_datasets([class_directories], classes=classes, defer_problems=defer_problems)
        assert defer_problems
        check_datasets(datasets)


def test_class_with_only_empty_masks_is_rejected(class_directories, save_image, ellipse):
    save_image("set/masks_tool/a.png", np.zeros_like(ellipse))
    with pytest.raises(DatasetError, match=r"--classes tool is in no mask.*BE, polyp, tool"):
        check_datasets(open_datasets([class_directories], classes=["tool"]))


def test_class_file_problems_name_the_file(class_directories, save_image, ellipse):
    save_image("set/masks_polyp/a.png", ellipse[1:])
    with pytest.raises(FileError, match=r"masks_polyp.a\.png: its size differs"):
        open_dataset(class_directories, classes=["BE", "polyp"]).samples[0].read()
    save_image("set/masks_BE/d.png", ellipse)
    with pytest.raises(DatasetError, match=r"masks without an image \(1\): masks_BE.d\.png"):
        open_dataset(class_directories, classes=["BE"])


def test_class_directories_in_subdirectories(tmp_path, save_image, make_frame, ellipse):
    for patient, name in (("p1", "1"), ("p2", "2")):
        save_image(f"{patient}/images/a.png", make_frame())
        save_image(f"{patient}/masks_{name}/a.png", ellipse)
    save_image("polyp-free/b.png", make_frame())
    masks = {sample.name: sample.read_mask() for sample in open_dataset(tmp_path, classes=["1"]).samples}
    assert {name: (mask.shape[0], mask.any()) for name, mask in masks.items()} == {
        "p1/a": (1, True),
        "p2/a": (1, False),
        "polyp-free/b": (1, False),
    }
    save_image("p3/images/a.png", make_frame())
    with pytest.raises(DatasetError, match=r"without a mask \(1\): p3"):
        open_dataset(tmp_path, classes=["1"])


def test_class_masks_follow_exif_rotation(tmp_path, save_image, make_frame, ellipse):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("images/a.jpg", make_frame(), exif=exif)
    save_image("images/b.jpg", make_frame())
    save_image("masks_x/a.png", ellipse)
    save_image("masks_y/b.png", ellipse)
    mask = open_dataset(tmp_path, classes=["x", "y"]).samples[0].read().mask
    assert np.array_equal(mask, np.rot90([ellipse, np.zeros_like(ellipse)], -1, (1, 2)))


def test_one_class_spans_datasets_of_different_formats(class_directories, save_image, make_frame, ellipse, tmp_path):
    save_image("binary/images/a.png", make_frame())
    save_image("binary/masks/a.png", ellipse)
    save_image("polyp-free/a.png", make_frame())
    paths = [class_directories, tmp_path / "binary", tmp_path / "polyp-free"]
    datasets = open_datasets(paths, classes=["BE", "polyp", "polyp=255"])
    assert "binary: frames per class: BE (0), polyp (1)" in check_datasets(datasets).notes
    assert np.array_equal(datasets[2].samples[0].read_mask(), np.zeros((2, 96, 128), bool))
    with pytest.raises(UsageError, match="--classes polyp=255"):
        open_datasets(paths, classes=["BE", "polyp"])


@pytest.mark.parametrize(
    ("name", "first", "second", "classes", "tolerance"),
    [
        ("m.png", 1, 2, ["1", "2"], 0),
        ("m.png", (255, 0, 0), (0, 128, 0), ["red", "b=0,128,0"], 0),
        ("m.jpg", (255, 0, 0), (0, 255, 0), ["a=red", "b=green"], 60),
    ],
)
def test_values_and_colours(name, first, second, classes, tolerance, ellipse, rectangle, save_image):
    expected = np.stack([ellipse, rectangle & ~ellipse])
    pixels = (np.multiply.outer(expected[0], first) + np.multiply.outer(expected[1], second)).astype(np.uint8)
    assert (read_target(save_image(name, pixels, quality=90), classes=classes).mask != expected).sum() <= tolerance


def test_thin_class_is_not_a_soft_edge(rectangle, save_image):
    line = np.zeros_like(rectangle)
    line[39, 50:110] = True
    palette_image = Image.fromarray((line + 2 * rectangle).astype(np.uint8))
    palette_image.putpalette([0, 0, 0, 100, 0, 0, 0, 255, 0])
    assert np.array_equal(read_target(save_image("p.png", palette_image), classes=["a=1"]).mask, [line])
    grey_path = save_image("g.png", (100 * line + 255 * rectangle).astype(np.uint8))
    assert np.array_equal(read_target(grey_path, classes=["100", "255"]).mask, [line, rectangle])


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nureter:128,0,0::\nkidney:0,128,0::\n"),
        ("class_names.txt", "_background_\nureter\nkidney"),
    ],
)
def test_pascal_voc_names_and_void(filename, text, ellipse, rectangle, save_image, make_frame, tmp_path):
    indices = np.where(ellipse, 1, 2 * rectangle)
    indices[:3] = 255
    save_image("JPEGImages/a.jpg", make_frame())
    save_image("SegmentationClass/a.png", make_palette_image(indices))
    (tmp_path / filename).write_text(text)
    for classes in (["kidney", "Ureter"], ["kidney=2", "ureter=#800000"]):
        target = open_dataset(tmp_path, classes=classes).samples[0].read_target()
        assert np.array_equal(target.mask, [indices == 2, indices == 1])
        assert np.array_equal(target.ignored, indices == 255)
    with pytest.raises(DatasetError, match=r"no class is called kidny; choose from: .*ureter, kidney"):
        open_dataset(tmp_path, classes=["ureter", "kidny"])
    with pytest.raises(DatasetError, match=r"--classes 7 is in no mask; the masks hold #008000 \(in 1\), #800000"):
        check_datasets(open_datasets([tmp_path], classes=["ureter", "tool=7"]))


def test_palette_png_with_embedded_names(ellipse, rectangle, save_image, make_frame, tmp_path):
    indices = np.where(ellipse, 1, 2 * rectangle)
    for stem, names in (("a", '["x, y", "z"]'), ("b", '["z", "x, y"]')):
        metadata = PngInfo()
        metadata.add_text("classes", names)
        save_image(f"images/{stem}.png", make_frame())
        save_image(f"masks/{stem}.png", make_palette_image(indices), pnginfo=metadata)
    first, second = (sample.read_mask() for sample in open_dataset(tmp_path, classes=["z", "x, y"]).samples)
    assert np.array_equal(first, [indices == 2, indices == 1])
    assert np.array_equal(second, first[::-1])


def test_coco_round_trip(ellipse, rectangle, save_image, make_frame, tmp_path):
    names = ["polyp, flat", "<é>", "tool"]
    regions = enumerate((ellipse, rectangle))
    records = [create_region_annotation(mask, (0, 0), (128, 96), class_index=index) for index, mask in regions]
    with open_coco_writer(tmp_path / "coco.json", *names) as add_image:
        add_image(save_image("images/a.png", make_frame()), (128, 96), records)
    reference = COCO(tmp_path / "coco.json")
    assert [reference.cats[record["category_id"]]["name"] for record in reference.anns.values()] == names[:2]
    (sample,) = open_dataset(tmp_path, classes=names[1::-1]).samples
    assert np.array_equal(sample.read().mask, [rectangle, ellipse])
    (sample,) = open_dataset(tmp_path, classes=["a=1"], ignore_labels=["<É>"]).samples
    assert np.array_equal(sample.read().mask, [ellipse & ~rectangle])
    with pytest.raises(DatasetError, match="--classes tool is in no mask"):
        check_datasets(open_datasets([tmp_path], classes=names))
    with pytest.raises(DatasetError, match="no class is called tol; choose from: polyp, flat, <é>, tool"):
        open_dataset(tmp_path, classes=["<é>", "tol"])


def test_check_command_reports_class_counts(class_directories, run_command):
    output = run_command("datasets", "--check", class_directories, "--classes", "BE,p=polyp").stdout
    assert "frames per class: BE (1), p (2)" in output


def test_edd2020_opens_as_it_is(real_data_directory):
    root = real_data_directory / "other/edd2020"
    dataset = open_dataset(root, classes=["BE", "suspicious", "HGD", "cancer", "polyp"])
    assert len(dataset) == 386
    for sample in dataset.samples[:10]:
        expected = [(root / f"masks_{name}/{sample.name}.png").exists() for name in dataset.class_names]
        assert sample.read().mask.any(axis=(1, 2)).tolist() == expected
