"""The sources of predictions: a model, or a directory that any tool wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Mask, Pixels
from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.datasets.errors import DatasetError
from endolens.datasets.formats.class_directories import parse_class_name
from endolens.datasets.hashes import HashIndex, compute_frame_hash, unpack_hashes
from endolens.datasets.labels import find_names
from endolens.datasets.pairing import name_files, pair_files
from endolens.datasets.samples import Dataset, Sample
from endolens.evaluation.classes import ScoredClasses
from endolens.evaluation.prediction_files import PredictionReader
from endolens.inference.predictor import Predictor
from endolens.media.buffers import RgbBuffer
from endolens.media.directories import IMAGE_SUFFIXES, walk_files
from endolens.media.images import read_image
from endolens.metrics.maps import ProbabilityMap
from endolens.results.findings import Finding


class Prediction(NamedTuple):
    probabilities: list[ProbabilityMap]
    """A map for each scored class."""
    masks: Sequence[Mask | None]
    """For each scored class, a model's own mask, which also applies its minimum confidence."""
    image: Pixels | None = None
    clean: Pixels | None = None
    restored: Pixels | None = None
    is_near_training: bool | None = None
    """Whether the model was trained on a near-duplicate of the frame, if that is known."""
    findings: Sequence[Sequence[Finding]] | None = None
    """For each scored class, a model's findings at any confidence."""


class PredictionSource(Protocol):
    """The predictions that an evaluation scores."""

    classes: ScoredClasses

    def predict_sample(self, sample: Sample) -> Prediction:
        """Return the prediction of `sample`. Thread-safe. Raises FileError."""

    def list_notes(self) -> list[str]:
        """Return the caveats of the scores, once every frame is predicted."""


def split_planes(array: NDArray[Any]) -> NDArray[Any]:
    """Return a (C, H, W) view of an (H, W) or (C, H, W) `array`."""
    return array.reshape(-1, *array.shape[-2:])


class ModelSource:
    """The predictions of `predictor` for `classes`."""

    def __init__(self, predictor: Predictor, classes: ScoredClasses) -> None:
        self.classes, self._specs = classes, predictor.classes
        self._predictor = predictor.copy_with_thresholds(min_confidence=0)
        self._training_hashes = HashIndex(unpack_hashes(predictor.info.training.frame_hashes))

    def predict_sample(self, sample: Sample) -> Prediction:
        """Run the model on one core. Restoration runs only if `sample` has a clean target."""
        image, clean = sample.read_images()
        result = self._predictor(RgbBuffer(image), restore=clean is not None, alone=False)
        findings, indices = result.findings, self.classes.model_indices
        result.findings = [each for each in findings if each.confidence >= self._specs[each.class_index].min_confidence]
        is_near_training = None
        if self._training_hashes:
            is_near_training = self._training_hashes.has_match(compute_frame_hash(image if clean is None else clean))
        return Prediction(
            [ProbabilityMap(split_planes(result.probability)[index]) for index in indices],
            [split_planes(result.mask)[index] for index in indices],
            image,
            clean,
            result.restored,
            is_near_training,
            [[finding for finding in findings if finding.class_index == index] for index in indices],
        )

    def list_notes(self) -> list[str]:
        """Return the caveats of the scores."""
        note = "The model has no record of its training frames, so overlap with them was not checked."
        return [] if self._training_hashes else [note]


class DirectorySource:
    """The maps in `directory`, or in its masks/ beside restored/. Either may have a subdirectory per dataset.

    The maps are one file per frame, or a subdirectory NAME or masks_NAME for each of `classes`. With `is_shared`,
    other datasets use `directory` too, so `dataset` must have its own subdirectory.
    """

    def __init__(self, directory: Path, dataset: Dataset, classes: ScoredClasses, *, is_shared: bool = False) -> None:
        if not directory.is_dir():
            raise FileError(directory, "no such directory of predictions")
        root = _find_directory(directory, dataset.name) or _find_directory(directory, "masks", dataset.name)
        if is_shared and not root:
            raise FileError(directory / dataset.name, "no such directory; each of several datasets needs its own")
        root = root or directory
        maps = _find_directory(root, "masks")
        self.classes, self._notes = classes, list[str]()
        parents = [maps or root, root, *([] if is_shared else [directory])]  # the dataset may share a class's name
        class_directories = _find_class_directories(parents, classes.names) if classes.items else []
        self._files = [
            self._pair_files(path, dataset.samples, "prediction", is_sparse=bool(parse_class_name(path.name)))
            for path in class_directories
        ] or [self._pair_files(maps or root, dataset.samples, "prediction")]
        self._readers = [
            PredictionReader(list(files.values()), None if class_directories else classes, dataset.ignore_labels)
            for files in self._files
        ]
        restored = _find_directory(root, "restored") if maps or class_directories else None
        restored = restored or _find_directory(directory, "restored", dataset.name)
        targets = [sample for sample in dataset.samples if sample.clean]
        self._restored = self._pair_files(restored, targets, "restored frame") if restored and targets else {}

    def _pair_files(
        self, directory: Path, samples: list[Sample], kind: str, is_sparse: bool = False
    ) -> dict[str, Path]:
        """Return each sample's file by name. With `is_sparse`, as in a dataset's masks_NAME/, a file may be missing."""
        paths = (path for path in walk_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES | {".npy"})
        files = name_files((path.relative_to(directory).as_posix(), path) for path in paths)
        pairing = pair_files({sample.name: sample.image for sample in samples}, files)
        problems, missing = list(pairing.ambiguous), pairing.left_only
        if missing and is_sparse:
            self._notes.append(
                f"{len(missing)} frames have no file in {directory.name}/, and count as predicted empty."
            )
        elif missing:
            cause = "" if files else "the directory has no images, so there is "
            problems.append(
                f"{directory}: {cause}no {kind} for {len(missing)} of {len(samples)} frames: "
                f"{format_list(missing, 100)}. Save one for each frame, under the frame's name."
            )
        if problems:
            raise DatasetError(problems)
        if extra := pairing.right_only:
            self._notes.append(f"{len(extra)} {kind}s belong to no frame and were not scored: {format_list(extra, 5)}.")
        return pairing.pairs

    def predict_sample(self, sample: Sample) -> Prediction:
        """Read the predictions of `sample`, and its images only if it has a clean target."""
        image, clean = sample.read_images() if sample.clean else (None, None)
        restored = read_image(self._restored[sample.name]) if sample.name in self._restored else None
        maps = []
        for files, reader in zip(self._files, self._readers, strict=True):
            if sample.name in files:
                maps += reader.read_maps(files[sample.name])
            else:
                maps.append(ProbabilityMap(np.zeros(sample.read_header().shape, np.uint8), 255))
        return Prediction(maps, [None] * len(maps), image, clean, restored)

    def list_notes(self) -> list[str]:
        """Return the caveats of the scores, once every frame is read."""
        return list(dict.fromkeys(self._notes + [note for reader in self._readers for note in reader.list_notes()]))


def _find_directory(parent: Path, name: str, *names: str) -> Path | None:
    """Return the directory parent/name/..., matching each name case-insensitively."""
    candidates = [parent / name, *(path for path in parent.iterdir() if path.name.casefold() == name.casefold())]
    directory = next((path for path in candidates if path.is_dir()), None)
    return _find_directory(directory, *names) if directory and names else directory


def _find_class_directories(parents: Sequence[Path], class_names: Sequence[str]) -> list[Path]:
    """Return each class's subdirectory in the first of `parents` that has one. Raises FileError if it lacks others."""
    for parent in parents:
        children = {
            parse_class_name(path.name) or path.name: path for path in sorted(parent.iterdir()) if path.is_dir()
        }
        matches = {name: find_names([name], children) for name in class_names}
        if all(matches.values()):
            return [children[match[0]] for match in matches.values()]
        if any(matches.values()) and parent in parents[:2]:
            missing = format_list(name for name in matches if not matches[name])
            raise FileError(parent, f"no subdirectory for the classes {missing}; add it, or omit them from --classes")
    return []


def describe_model(name: str, predictor: Predictor, classes: ScoredClasses) -> dict[str, Any]:
    """Return the `source` entry of summary.json for `classes` of the model that was given as `name`."""
    path, specs = Path(name).absolute(), [predictor.classes[index] for index in classes.model_indices]
    settings = [spec.model_dump(include={"threshold", "min_confidence"}) for spec in specs]
    return {
        "name": path.parent.name if path.stem == "model" else path.name,
        "model": name,
        **{key: getattr(predictor.info, key) for key in ("architecture", "parameters", "input_size")},
        "target": ", ".join(spec.name for spec in specs),
        **(settings[0] if len(specs) == 1 else dict.fromkeys(settings[0])),
        "classes": dict(zip(classes.names, settings, strict=True)),
        "training_data": predictor.info.training.data,
    }
