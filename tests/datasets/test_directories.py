import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from endolens.core.errors import FileError, UsageError
from endolens.core.names import get_unique_names
from endolens.datasets.checks import check_datasets
from endolens.datasets.errors import DatasetError
from endolens.datasets.folder import open_dataset, open_datasets
from endolens.datasets.pairing import pair_files


@pytest.fixture
def create_files(tmp_path):
    """Empty files are enough to pair."""

    def touch_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return touch_files


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Original/{}.tif", "Ground Truth/{}.tif"),
        ("ETIS-LaribPolypDB/{}.tif", "Ground Truth/p{}.tif"),
        ("image/{}.png", "masks/{}_mask.png"),
        ("IMAGES/CASE {}.JPG", "Masks/case_{}-GT.PNG"),
        ("images/Lésion {}.jpg", unicodedata.normalize("NFD", "masks/lésion {}.png")),
        ("images/img_00{}.jpg", "labels/mask_{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("images/v1.{}.jpg", "masks/v1.{}.png"),
        ("images/patient{}/1.jpg", "masks/patient{}/1.png"),
        ("patient{}/images/1.jpg", "patient{}/masks/1.png"),
        ("images/video/{}.jpg", "masks/{}.png"),
        ("Kvasir-SEG/images/{}.jpg", "Kvasir-SEG/masks/{}.jpg"),
        ("data_C{0}/images_C{0}/a.jpg", "data_C{0}/masks_C{0}/a_mask.jpg"),
        ("images_C{}/a.jpg", "masks_C{}/a.jpg"),
        ("train/train/{}.jpeg", "train_gt/train_gt/{}.jpeg"),
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "masks/{}.png"),
    ],
)
def test_pairs_by_name(image, mask, create_files):
    expected = {image.format(n): mask.format(n) for n in (1, 2, 10, 11)}
    sidecars = [Path(name).with_name(j) for name in (image.format(1), mask.format(1)) for j in SIDECARS]
    root = create_files(*expected, *expected.values(), *sidecars)
    found = {sample.image: sample.annotation.path for sample in open_dataset(root).samples}
    assert found == {root / image: root / mask for image, mask in expected.items()}


SIDECARS = ("Thumbs.db", ".DS_Store", "._1.jpg", "1.json", "notes.txt")


def test_unpaired_and_ambiguous_files_are_listed_together(create_files):
    root = create_files("images/a.jpg", "images/b.jpg", "masks/c.png", "masks/a.png", "masks/a.tif", "clean/d.png")
    with pytest.raises(DatasetError) as caught:
        open_dataset(root)
    assert len(caught.value.problems) == 4
    assert all(name in str(caught.value) for name in ("b.jpg", "c.png", "a.png", "a.tif", "d.png"))


def test_duplicate_stem(create_files):
    root = create_files("images/a.jpg", "images/a.png", "masks/a.png")
    with pytest.raises(DatasetError, match="could pair"):
        open_dataset(root)
    samples = open_dataset(create_files("masks/a.jpg")).samples
    assert [(sample.name, sample.annotation.path.name) for sample in samples] == [("a.jpg",) * 2, ("a.png",) * 2]


@pytest.mark.parametrize(("left", "right"), [("ann/1", "bob/1"), ("1_11", "11_1"), ("10", "1"), ("a1", "b1")])
def test_different_frames_never_pair(left, right):
    assert not pair_files({left: Path(left)}, {right: Path(right)}).pairs


def test_bkai_layout_skips_unlabelled_test_frames(create_files):
    dataset = open_dataset(create_files("train/train/a.jpeg", "train_gt/train_gt/a.jpeg", "test/test/b.jpeg"))
    assert [sample.image.name for sample in dataset.samples] == ["a.jpeg"]


def test_other_directories_are_skipped_with_a_note(create_files):
    dataset = open_dataset(create_files("images/a.jpg", "masks/a.png", "bbox_image/a.jpg", "clean/a.png"))
    assert [(sample.name, sample.clean.name) for sample in dataset.samples] == [("a", "a.png")]
    assert "bbox_image" in dataset.notes[0]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ((), "no images"),
        (("images/a.jpg",), "no masks here.*polyp-free"),
        (("images/a.jpg", "gt/a.png", "labels/a.png"), "cannot tell which holds the masks"),
        ([f"{subset}/{role}/a.png" for subset in ("train", "test") for role in ("images", "masks")], "both training"),
    ],
)
def test_invalid_directories(names, cause, create_files):
    with pytest.raises(DatasetError, match=cause):
        open_dataset(create_files(*names))


@pytest.mark.parametrize(
    ("image", "opened"),
    [("polyp-free/b.jpg", "polyp-free"), ("No Polyp/images/b.jpg", "No Polyp"), ("normal/b.jpg", "normal")]
    + [(image, "") for image in ("polyp-free/b.jpg", "images/polyp_free/b.jpg", "normal/b.jpg")],
)
def test_polyp_free_frames_are_declared(image, opened, create_files, save_image, make_frame):
    save_image(image, make_frame())
    root = create_files("images/a.jpg", "masks/a.png", "normal/polyp-free.txt")
    dataset = open_dataset(root / opened)
    (sample,) = (sample for sample in dataset.samples if sample.image.stem == "b")
    assert np.array_equal(sample.read()[1], np.zeros((96, 128), bool))
    assert "1 frames are declared polyp-free" in dataset.notes[0]


def test_unlabelled_frames(save_image, make_frame):
    (sample,) = open_dataset(save_image("seg1_frame1.png", make_frame()).parent, unlabelled=True).samples
    assert not sample.is_labelled
    assert sample.read()[1:] == (None, None)


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
@pytest.mark.parametrize(
    ("orientation", "drawn"),
    [(n, "upright") for n in (3, 6, 8)] + [(3, "tagged"), (6, "tagged")] + [(n, "stored") for n in (5, 6, 7, 8)],
)
def test_rotated_images_keep_their_masks(suffix, orientation, drawn, ellipse, save_image, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(Image.open(save_image(".upright.png", ellipse, exif=exif)))) > 0
    save_image(f"images/a.{suffix}", ellipse, exif=exif)
    save_image(
        "masks/a.png", upright if drawn == "upright" else ellipse, **({"exif": exif} if drawn == "tagged" else {})
    )
    image, mask, _ = open_dataset(tmp_path).samples[0].read()
    assert np.array_equal(mask, upright)
    assert np.array_equal(mask, image[..., 0] > 128)


def test_size_mismatch_is_rejected(ellipse, save_image, make_frame, tmp_path):
    save_image("images/a.png", make_frame())
    save_image("masks/a.png", ellipse.T)
    with pytest.raises(FileError, match=r"images.a\.png.*128x96.*masks.a\.png is 96x128"):
        open_dataset(tmp_path).samples[0].read()


def test_check_reports_all_problems(ellipse, save_image, make_frame, tmp_path, run_command):
    for name in ("good", "small", "broken", "alone", "cut"):
        save_image(f"set/images/{name}.png", make_frame())
    for name, mask in {"good": ellipse, "small": ellipse[1:], "cut": ellipse}.items():
        save_image(f"set/masks/{name}.png", mask)
    (tmp_path / "set/masks/broken.png").write_text("text")
    cut = tmp_path / "set/images/cut.png"
    cut.write_bytes(cut.read_bytes()[:300])
    message = run_command("datasets", "--check", tmp_path / "set", tmp_path / "nowhere", expected_status=1).stderr
    assert "5 problems" in message
    assert all(name in message for name in ("small", "broken", "alone", "cut", "nowhere"))


def test_values_are_reported_and_labels_checked(ellipse, save_image, make_frame, tmp_path):
    for level in (0, 1, 2):
        save_image(f"images/{level}.png", make_frame(level))
        save_image(f"masks/{level}.png", ellipse * np.uint8(level))
    assert "hold 1 (in 1), 2 (in 1)" in check_datasets(open_datasets([tmp_path])).notes[1]
    assert {sample.name for sample in check_datasets(open_datasets([tmp_path], ["2"])).empty} == {"0", "1"}
    for labels in (["3"], ["2", "3"]):
        with pytest.raises(DatasetError, match="--label 3 is in no mask"):
            check_datasets(open_datasets([tmp_path], labels))
    with pytest.raises(UsageError, match="value"):
        open_dataset(tmp_path, ["polyp"])


def test_colliding_names_include_parents():
    paths = [Path("d/train/kvasir"), Path("d/test/kvasir"), Path("d/test/etis/masks/..")]
    assert get_unique_names(paths) == ["train/kvasir", "test/kvasir", "etis"]
    with pytest.raises(UsageError, match="twice"):
        get_unique_names([Path("a"), Path("./a")])
