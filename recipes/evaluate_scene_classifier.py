"""Score the bundled scene classifier on images that it was not trained on. See docs/explanation/scene-classifier.md."""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import av
import numpy as np
from scene_augmentation import augment_view
from scene_data import LANDMARK_CLASSES, Sample, crop_view, list_image_paths, load_samples

from endolens.core.arrays import Pixels
from endolens.inference.scenes import classify_scene
from endolens.media.images import read_image

IN_BODY_DIRECTORIES = (
    *(f"test/{name}/images" for name in ("kvasir", "clinicdb", "colondb", "etis", "polypgen", "polyp-free")),
    "test/sequences/images",
    *(
        f"degraded/{kind}/{name}/images"
        for kind in ("shifted", "aligned")
        for name in ("kvasir", "clinicdb", "colondb")
    ),
    "smoke/test/images",
    "smoke/test/clean",
)
IN_BODY_VIDEOS = ("other/video/colonoscopy.mp4", "other/video/smoke.avi")
AUGMENTED_COPY_COUNT = 10


def report_source(name: str, views: Iterable[Pixels], *, is_in_body: bool) -> None:
    scenes = [classify_scene(view) for view in views]
    correct_count = sum(scene.is_in_body == is_in_body for scene in scenes)
    worst = (min if is_in_body else max)(scene.in_body_probability for scene in scenes)
    outcome = "kept" if is_in_body else "blanked"
    print(f"{name}: {outcome} {correct_count}/{len(scenes)}, worst in_body_probability {worst:.3f}", flush=True)


def report_with_augmentation(name: str, views: Sequence[Pixels], *, is_in_body: bool) -> None:
    rng = np.random.default_rng(0)
    report_source(name, views, is_in_body=is_in_body)
    copies = (augment_view(view, rng, is_in_body=is_in_body) for view in views for _ in range(AUGMENTED_COPY_COUNT))
    report_source(f"{name}, augmented", copies, is_in_body=is_in_body)


def report_landmarks(samples: Sequence[Sample]) -> None:
    pairs = [(sample.class_names[0], classify_scene(sample.view).name) for sample in samples]
    label_counts, prediction_counts = (Counter(names) for names in zip(*pairs, strict=True))
    for name in LANDMARK_CLASSES:
        correct_count = pairs.count((name, name))
        print(
            f"{name}: recall {correct_count}/{label_counts[name]}, precision {correct_count}/{prediction_counts[name]}"
        )


def read_views(directory: Path) -> Iterable[Pixels]:
    return (crop_view(read_image(path)) for path in list_image_paths(directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("photograph_directories", type=Path, nargs="*", help="further out-of-body images")
    arguments = parser.parse_args()
    samples = load_samples(arguments.data_directory, "test")
    for source in ("photographs", "landmarks", "edd2020"):
        views = [sample.view for sample in samples if sample.source == source]
        report_with_augmentation(source, views, is_in_body=source != "photographs")
    for directory in arguments.photograph_directories:
        report_with_augmentation(directory.name, list(read_views(directory)), is_in_body=False)
    for name in IN_BODY_DIRECTORIES:
        report_source(name, read_views(arguments.data_directory / name), is_in_body=True)
    for name in IN_BODY_VIDEOS:
        with av.open(arguments.data_directory / name) as container:
            frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
            report_source(name, (crop_view(np.asarray(frame, np.uint8)) for frame in frames), is_in_body=True)
    report_landmarks([sample for sample in samples if sample.source == "landmarks"])


if __name__ == "__main__":
    main()
