"""Writing a degraded dataset with its clean targets, its masks and a manifest of the effects."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import model_validator

from endolens.core.arrays import Mask
from endolens.core.errors import FileError, UsageError
from endolens.core.files import compute_sha256, write_bytes
from endolens.core.names import format_list, get_unique_names, normalize_filename
from endolens.core.output_directory import OutputDirectory, make_protected_file_error, open_output_directory
from endolens.core.parallel import get_core_count, map_in_order
from endolens.core.progress import track_progress
from endolens.core.validation import FrozenModel
from endolens.datasets.checks import check_labels_matched
from endolens.datasets.degraded_set import MANIFEST_FILENAME, is_subdirectory
from endolens.datasets.folder import open_datasets
from endolens.datasets.formats.class_directories import format_directory_name
from endolens.datasets.formats.masks import encode_target
from endolens.datasets.pairing import name_files
from endolens.datasets.samples import Dataset, Sample, read_header
from endolens.degradation.arrays import apply_to_pixels, sample_degradation
from endolens.degradation.manifest import DegradationManifest
from endolens.degradation.parameters import Degradation
from endolens.degradation.recipes import check_severity, find_recipe
from endolens.media.directories import VIDEO_SUFFIXES, walk_files
from endolens.media.images import write_image
from endolens.media.resizing import resize_image

MAX_SIZE = 6000
"""The frames in progress hold at most this many pixels squared. A blur needs over 100 bytes per pixel."""


class SamplingSettings(FrozenModel):
    """The options of `endolens degrade` that determine each frame's effects."""

    recipe: str = "field"
    severity: float = 1.0
    seed: int = 0
    motion_px: tuple[int, int] | None = None
    whole_frame: bool | None = None

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        find_recipe(self.recipe, self.motion_px)
        check_severity(self.severity)
        return self

    def sample_parameters(self, image: Path) -> Degradation:
        """Sample effects, seeded by the name and bytes of `image`: two frames may have either in common."""
        try:
            seed = f"{self.seed} {normalize_filename(image.name)} {compute_sha256(image)}"
        except OSError as error:
            raise FileError(image, str(error.strerror)) from error
        return sample_degradation(find_recipe(self.recipe, self.motion_px), self.severity, seed, self.whole_frame)


EffectSource = SamplingSettings | DegradationManifest


@dataclass
class DegradeResult:
    """The number of frames written, and the messages for the user."""

    written_count: int = 0
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def degrade_files(
    inputs: Sequence[Path],
    output: Path,
    source: EffectSource,
    *,
    size: int | None = None,
    labels: Sequence[str] = (),
    classes: Sequence[str] = (),
    overwrite: bool = False,
) -> DegradeResult:
    """Write a degraded dataset. A file that fails is listed in the result, and the others are still written.

    Args:
        inputs: Datasets, directories of images, or image files.
        output: The output directory.
        source: The settings to sample new effects with, or a manifest to replay.
        size: Resize each frame to this width and height first.
        labels: The labels to merge into masks/. By default, all of them.
        classes: Instead of `labels`, NAME or NAME=LABEL for each masks_NAME/ directory to write. By default, those
            of the inputs.
        overwrite: Whether to replace an earlier run in `output`.
    """
    size = source.size if size is None and isinstance(source, DegradationManifest) else size
    if size is not None and not 1 <= size <= MAX_SIZE:
        raise UsageError(f"The size must be from 1 to {MAX_SIZE} pixels, got {size}.")
    for path in inputs:
        if output.resolve().is_relative_to(path.resolve()):
            raise UsageError(f"{output} would become part of the input {path}. Choose a directory outside it.")
    with open_output_directory(output, "degrade", overwrite=overwrite) as directory:
        _check_earlier_run(directory)
        result, datasets = DegradeResult(), _open_inputs(inputs, labels, classes)
        samples = _find_samples(inputs, datasets, result)
        class_names = next((dataset.class_names for dataset in datasets.values()), ())
        if class_names and (unlabelled := [name for name, sample in samples.items() if not sample.is_labelled]):
            result.failures.append(f"skipped {format_list(unlabelled, 5)}: a missing mask would mean an absent class")
            samples = {name: sample for name, sample in samples.items() if sample.is_labelled}
        _degrade_samples(samples, class_names, directory, source, size, result)
    return result


def _degrade_samples(
    samples: dict[str, Sample],
    class_names: Sequence[str],
    output: OutputDirectory,
    source: EffectSource,
    size: int | None,
    result: DegradeResult,
) -> None:
    input_files = [(each.image, each.clean, each.annotation and each.annotation.path) for each in samples.values()]
    output.check_files([MANIFEST_FILENAME], [path for paths in input_files for path in paths if path])
    frames: dict[str, Degradation] = {}
    worker_count = get_core_count()
    for name, sample in samples.items():
        try:
            worker_count = min(worker_count, _get_max_worker_count(sample.image, size))
            frames[name] = _get_degradation(name, sample, source)
        except FileError as error:
            result.failures.append(str(error))
    if not frames:
        return
    # Old images are deleted and the new manifest is written first, so a killed run is always detected as incomplete.
    output.remove_unmodified(name for name in output.list_files() if name.startswith("images/"))
    output.prepare_files(_list_frame_files(frames, class_names))
    settings = source.settings if isinstance(source, DegradationManifest) else source.model_dump()
    manifest = DegradationManifest.model_construct(size=size, settings=settings, frames=frames)
    manifest.write_file(output.path)

    def process_frame(name: str) -> FileError | None:
        paths = [output.path / path for path in _list_frame_files([name], class_names)]
        try:
            _write_frame(samples[name], frames[name], size, paths)
        except FileError as error:
            return error
        return None

    with track_progress("Degrading", len(frames)) as advance:
        for name, failure in zip(list(frames), map_in_order(process_frame, list(frames), worker_count), strict=True):
            if failure:
                result.failures.append(str(failure))
                del manifest.frames[name]
            advance(1)
    if result.failures:
        manifest.write_file(output.path)
    result.written_count = len(manifest.frames)


def _get_max_worker_count(image: Path, size: int | None) -> int:
    """Return how many frames of the size of `image` fit in the memory limit."""
    if image.suffix.lower() in VIDEO_SUFFIXES:
        raise FileError(image, "only stills can be degraded; save the video's frames as images")
    shape = read_header(image).shape  # an unreadable file fails here, before an earlier run is deleted
    height, width = (size, size) if size else shape
    if height * width > MAX_SIZE**2:
        raise FileError(image, f"{width}x{height} is over {MAX_SIZE**2 // 10**6} megapixels; add --size")
    return MAX_SIZE**2 // (height * width)


def _get_degradation(name: str, sample: Sample, source: EffectSource) -> Degradation:
    if isinstance(source, SamplingSettings):
        return source.sample_parameters(sample.image)
    if name not in source.frames:
        raise FileError(sample.image, f"{MANIFEST_FILENAME} has no frame named {name}; give the inputs that made it")
    return source.frames[name]


def _write_frame(sample: Sample, degradation: Degradation, size: int | None, paths: Sequence[Path]) -> None:
    image_path, clean_path, *mask_paths = paths
    image, clean = sample.read_images()
    target = sample.read_target() if sample.is_labelled else None
    if size:
        image = resize_image(image, size, size)
        clean = None if clean is None else resize_image(clean, size, size)
    degraded = apply_to_pixels(image, degradation)
    if target and not target.boxes:  # a mask cannot hold boxes, and an empty one would declare a negative
        ignored = None if target.ignored is None else _resize_mask(target.ignored, size)
        for mask_path, plane in zip(mask_paths, target.mask.reshape(-1, *target.mask.shape[-2:]), strict=True):
            write_bytes(mask_path, encode_target(_resize_mask(plane, size), ignored))
    write_image(clean_path, image if clean is None else clean)
    write_image(image_path, degraded)  # last: an interrupted run never leaves an image without its targets


def _resize_mask(mask: Mask, size: int | None) -> Mask:
    return resize_image(mask * np.uint8(255), size, size) > 127 if size else mask


def _open_inputs(inputs: Sequence[Path], labels: Sequence[str], classes: Sequence[str]) -> dict[Path, Dataset]:
    """Open those `inputs` that are datasets. With no selection, their masks_NAME/ directories are the classes."""
    paths = [path for path in inputs if path.is_dir() or path.suffix.lower() == ".json"]
    datasets = open_datasets(paths, labels, classes=classes, unlabelled=True, defer_problems=True)
    names = dict.fromkeys(name for dataset in datasets for name in dataset.class_directory_names)
    if classes and datasets:
        _check_classes(datasets)
    elif names and not labels:
        classes = [f"{name.replace('=', '-')}={name}" for name in names]
        datasets = open_datasets(paths, classes=classes, unlabelled=True, defer_problems=True)
    return dict(zip(paths, datasets, strict=True))


def _check_classes(datasets: Sequence[Dataset]) -> None:
    """Raise DatasetError for a label that is in no frame. Masks are read only until each label has been found."""
    unmatched, mask_values = set(datasets[0].labels), []
    for sample in (sample for dataset in datasets for sample in dataset.samples):
        with suppress(FileError):  # reported when the frame is written
            target = sample.read_target()
            mask_values.append((target.values, target.matched))
            if not (unmatched := unmatched.difference(target.matched)):
                return
    check_labels_matched(datasets, mask_values)


def _find_samples(inputs: Sequence[Path], datasets: dict[Path, Dataset], result: DegradeResult) -> dict[str, Sample]:
    """Return the samples by output name. With several `inputs`, each directory's name is a prefix."""
    samples: list[tuple[str, Sample]] = []
    files = []
    for path, name in zip(inputs, get_unique_names(inputs), strict=True):
        if (dataset := datasets.get(path)) is None:
            files.append((name, path))
            continue
        result.failures += dataset.problems
        result.notes += [f"{path}: {note}" for note in dataset.notes]
        if 0 < len(unlabelled := [sample.name for sample in dataset.samples if not sample.is_labelled]) < len(dataset):
            result.notes.append(f"{path}: no mask for {format_list(unlabelled, 5)}")
        samples += [(f"{name}/{sample.name}" if inputs[1:] else sample.name, sample) for sample in dataset.samples]
    samples += [(name, Sample(name, path)) for name, path in name_files(files).items()]
    counts = Counter(normalize_filename(name) for name, _ in samples)
    for name, sample in samples:
        if counts[normalize_filename(name)] > 1:
            result.failures.append(f"{sample.image}: another input would also be saved as {name}.png; rename one")
    return {name: sample for name, sample in samples if counts[normalize_filename(name)] == 1}


def _check_earlier_run(directory: OutputDirectory) -> None:
    """Any other file in the dataset's subdirectories stops the run, since it would become part of the dataset."""
    output = directory.path
    if not directory.has_manifest and (output / MANIFEST_FILENAME).exists():
        directory.adopt_files([MANIFEST_FILENAME, *_list_frame_files(DegradationManifest.read_file(output).frames)])
    subdirectories = [path for path in output.glob("*") if path.is_dir() and is_subdirectory(path.name)]
    for path in (path for subdirectory in subdirectories for path in walk_files(subdirectory)):
        if not directory.manifest.get_checksums(path.relative_to(output).as_posix()) and path.name != "Thumbs.db":
            raise make_protected_file_error(path, "was not written by `endolens degrade`")


def _list_frame_files(frame_names: Iterable[str], class_names: Sequence[str] = ()) -> list[str]:
    """Return the relative path of each frame's image, clean target and masks, in that order."""
    subdirectories = ["images", "clean", *(map(format_directory_name, class_names) if class_names else ["masks"])]
    return [f"{subdirectory}/{name}.png" for name in frame_names for subdirectory in subdirectories]
