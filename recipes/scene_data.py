"""The scene classifier's data sources, labels and splits."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import skimage.data

from endolens.core.arrays import Pixels
from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.results.scene import OUT_OF_BODY_CLASS
from endolens.synthetic.clip import FRAME_COUNT, render_synthetic_frames

LANDMARK_CLASSES = ("cecum", "colon", "ileocecal-valve", "ileum", "instrument", "retroflexion")
IN_BODY_CLASSES = (*LANDMARK_CLASSES, "upper-gi", "laparoscopy")
POLYP_CLASSES = ("colon", "instrument")
GASTROVISION_PREFIX_CLASSES = {
    "cecum": "cecum",
    "icv": "ileocecal-valve",
    "ileum": "ileum",
    "retroflex": "retroflexion",
}
EDD2020_TEST_PREFIX = "EDD2020_INAB"
VIEW_SIZE = 224

Split = Literal["train", "validation", "test"]


class Sample(NamedTuple):
    view: Pixels
    class_names: tuple[str, ...]
    """The candidate classes: several if the source does not label the landmark."""
    source: str


def load_samples(data_directory: Path, split: Split) -> list[Sample]:
    """Load the field of view of each image in `split`. Photographs are uncropped in the training split."""
    samples = []
    for path, class_names, source, path_split in _list_images(data_directory):
        if path_split == split:
            pixels = read_image(path)
            is_uncropped = source == "photographs" and split == "train"
            samples.append(Sample(pixels if is_uncropped else crop_view(pixels), class_names, source))
    if split == "train":
        samples += [*_render_colon_samples(), *_load_face_samples()]
    return samples


def crop_view(pixels: Pixels) -> Pixels:
    return resize_image(pixels[find_field(pixels).slices], VIEW_SIZE, VIEW_SIZE)


def list_image_paths(directory: Path) -> list[Path]:
    if not (paths := sorted(path for path in directory.rglob("*") if path.suffix in (".webp", ".jpg", ".png"))):
        raise FileNotFoundError(f"No images in {directory}")
    return paths


def _list_images(data_directory: Path) -> Iterator[tuple[Path, tuple[str, ...], str, Split]]:
    def list_paths(*names: str) -> Iterable[Path]:
        return (path for name in names for path in list_image_paths(data_directory / name))

    for path in list_paths(f"other/scenes/{OUT_OF_BODY_CLASS}"):
        yield path, (OUT_OF_BODY_CLASS,), "photographs", _assign_split(path.stem)

    # GastroVision frames recur across directories, under names that share only the start of the identifier.
    seen_identifiers = set()
    for path in list_paths("validation/polyp-free"):
        seen_identifiers.add(_get_identifier(path))
        yield path, _get_gastrovision_classes(path), "landmarks", "validation"
    for path in list_paths(*(f"other/scenes/{name}" for name in LANDMARK_CLASSES), "extra/gastrovision"):
        if (identifier := _get_identifier(path)) not in seen_identifiers:
            seen_identifiers.add(identifier)
            is_labelled = path.parent.name in LANDMARK_CLASSES
            class_names = (path.parent.name,) if is_labelled else _get_gastrovision_classes(path)
            yield path, class_names, "landmarks", "test" if _assign_split(identifier) == "test" else "train"

    for path in list_paths("other/edd2020/images"):
        mask_name = f"{path.stem}.png"
        if (data_directory / "other/edd2020/masks_BE" / mask_name).exists():
            class_names = ("upper-gi",)
        elif (data_directory / "other/edd2020/masks_polyp" / mask_name).exists():
            class_names = POLYP_CLASSES
        else:
            class_names = ("upper-gi", *POLYP_CLASSES)
        yield path, class_names, "edd2020", "test" if path.stem.startswith(EDD2020_TEST_PREFIX) else "train"

    polyp_directories = [f"train/{name}/images" for name in ("kvasir", "clinicdb", "bkai", "polypgen")]
    for path in list_paths(*polyp_directories, "extra/sequences/images"):
        yield path, POLYP_CLASSES, "colonoscopy", "train"
    for path in list_paths("train/polyp-free/images"):
        yield path, ("cecum", "colon"), "colonoscopy", "train"
    for path in list_paths("validation/sequences/images"):
        yield path, POLYP_CLASSES, "colonoscopy", "validation"
    for path in list_paths("smoke/train"):
        yield path, ("laparoscopy",), "laparoscopy", "train"


def _assign_split(key: str) -> Split:
    bucket = zlib.crc32(key.encode()) % 10
    return "test" if bucket < 2 else "validation" if bucket == 2 else "train"


def _get_identifier(path: Path) -> str:
    return path.stem.split("_", 1)[-1][:13]


def _get_gastrovision_classes(path: Path) -> tuple[str, ...]:
    return (GASTROVISION_PREFIX_CLASSES.get(path.stem.split("_")[0], "colon"),)


def _render_colon_samples() -> Iterator[Sample]:
    """Seed 0, which the demo uses, is held out."""
    for seed in (1, 2, 3):
        for frame in render_synthetic_frames(indices=range(seed, FRAME_COUNT, 6), seed=seed):
            yield Sample(crop_view(frame.pixels), ("colon",), "synthetic")


def _load_face_samples() -> Iterator[Sample]:
    """scikit-image's 100 grayscale LFW faces of 25×25 pixels, colorized: they resemble defocused close-ups."""
    rng = np.random.default_rng(0)
    for face in skimage.data.lfw_subset()[:100]:
        skin_color = 255 * (1 - rng.uniform(0.15, 0.4) * np.array([0, 1, 1.4]))
        pixels = cv2.resize(face, (VIEW_SIZE, VIEW_SIZE), interpolation=cv2.INTER_CUBIC)[..., None] * skin_color
        yield Sample(pixels.clip(0, 255).astype(np.uint8), (OUT_OF_BODY_CLASS,), "faces")
