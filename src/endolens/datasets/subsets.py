"""The training and test subsets that an export defines by directory or by list file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from endolens.core.errors import FileError
from endolens.core.names import format_list, get_absolute_path, normalize_filename
from endolens.datasets.formats.shapes.annotation import report_parse_errors
from endolens.datasets.pairing import remove_image_suffix, split_words
from endolens.datasets.samples import Dataset

_SPLIT_WORDS = ({"train", "training", "traindataset", "trainval"}, {"test", "testing", "testdataset"})
_LIST_STEMS = ("train", "trainval", "test")


def check_single_split(root: Path, subpaths: Iterable[str]) -> None:
    """Raise FileError if `subpaths` name both a training and a test split, which one dataset would mix."""
    words = {subpath: set(split_words(subpath.replace("/", " "))) for subpath in subpaths}
    train, test = (sorted(subpath for subpath in words if words[subpath] & keywords) for keywords in _SPLIT_WORDS)
    if train and test and train != test:
        raise FileError(root, f"it holds both training and test data ({train[0]}, {test[0]}); give one of them")


def find_list_files(files: Sequence[Path]) -> list[Path]:
    """Return those of `files` that list a subset's frames, such as train.txt, and are not empty."""
    return [
        file for file in files if file.suffix == ".txt" and file.stem.lower() in _LIST_STEMS and file.stat().st_size
    ]


def get_list_root(list_file: Path) -> Path:
    """Return the dataset directory of `list_file`: its own, or the one that holds Pascal VOC's ImageSets/."""
    parents = get_absolute_path(list_file).parents
    return next((each.parent for each in parents[:2] if each.name == "ImageSets"), list_file.parent)


def select_listed_samples(dataset: Dataset, list_file: Path) -> Dataset:
    """Return `dataset` with only the frames in `list_file`, which has a name or a path on each line.

    Raises:
        FileError: If a line matches no frame or several, or the file has no line.
    """

    def list_endings(path: str) -> list[tuple[str, ...]]:
        parts = normalize_filename(remove_image_suffix(path.replace("\\", "/"))).split("/")
        return [tuple(parts[index:]) for index in range(len(parts))]

    by_ending = defaultdict(list)
    for sample in dataset.samples:
        for ending in list_endings(sample.image.as_posix()):
            by_ending[ending].append(sample)
    with report_parse_errors(list_file, "it as a UTF-8 list of frames"):
        lines = [line.strip() for line in list_file.read_text("utf-8-sig").splitlines() if line.strip()]
    selected, unmatched = set(), []
    for line in lines:
        # A line is often a path on another machine, so the longest common ending decides.
        if len(samples := next(filter(None, map(by_ending.get, list_endings(line))), [])) == 1:
            selected.update(samples)
        else:
            unmatched.append(line)
    if (unmatched or not lines) and not dataset.problems:
        cause = f"lines that match no frame of {dataset.directory}, or several: {format_list(unmatched, 5)}"
        raise FileError(list_file, cause if lines else "it lists no frames")
    return replace(dataset, samples=[sample for sample in dataset.samples if sample in selected])
