"""Pairing files by name, never by sort order."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from endolens.core.names import format_list, normalize_filename
from endolens.media.directories import IMAGE_SUFFIXES, list_image_files

MASK_WORDS = frozenset(
    {"mask", "masks", "gt", "gts", "groundtruth", "label", "labels", "annotation", "annotations"}
    | {"seg", "segmentation", "segmentations", "segmentationclass", "segmentationclasspng"}
)
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "original", "originals", "frame", "frames", "jpegimages"})
_ROLE_WORDS = MASK_WORDS | IMAGE_WORDS | {"clean", "pred", "prediction"}


@dataclass(frozen=True)
class Pairing:
    """The result of `pair_files`."""

    pairs: dict[str, Path]
    """The right file of each left name that has one, in the order of the left names."""
    left_only: dict[str, Path]
    right_only: dict[str, Path]
    ambiguous: list[str]
    """One message for each set of files that could pair in more than one way. They are in none of the above."""


def list_named_images(directory: Path) -> dict[str, Path]:
    """Return the image files under `directory`, keyed as by `name_files`."""
    return name_files((path.relative_to(directory).as_posix(), path) for path in list_image_files(directory))


def name_files(files: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Key each (name, path) by its name without the suffix, unless two names would then collide."""
    stems = [(name.removesuffix(path.suffix), name, path) for name, path in files]
    counts = Counter(stem for stem, _, _ in stems) + Counter(name for _, name, _ in stems)
    return {stem if counts[stem] == 1 else name: path for stem, name, path in stems}


def split_words(name: str) -> list[str]:
    """Return the words and numbers in `name`, in lower case and without accents or punctuation."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).casefold()
    return re.findall(r"[0-9]+|[^0-9\s_.()\[\]-]+", re.sub(r"ground[\s_-]truth", "groundtruth", unaccented))


def pair_files(left: Mapping[str, Path], right: Mapping[str, Path]) -> Pairing:
    """Pair two sets of files by name: exact matches first, then progressively normalised names."""
    left_only, right_only = dict(left), dict(right)
    pairs: dict[str, Path] = {}
    ambiguous: list[str] = []
    for get_key in _KEY_FUNCTIONS:
        if not (left_only and right_only):
            break
        groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for index, names in enumerate((left_only, right_only)):
            for name in names:
                groups[get_key(name)][index].append(name)
        for left_names, right_names in filter(all, groups.values()):
            if get_key is get_name_key and "/" in "".join(left_names) and "/" in "".join(right_names):
                continue  # one patient's 001 must never pair with another's
            left_files, right_files = list(map(left_only.pop, left_names)), list(map(right_only.pop, right_names))
            if len(left_files) == len(right_files) == 1:
                pairs[left_names[0]] = right_files[0]
            else:
                candidates = format_list(right_files)
                ambiguous.append(f"{format_list(left_files)}: could pair with {candidates}; rename or remove one")
    return Pairing({name: pairs[name] for name in left if name in pairs}, left_only, right_only, ambiguous)


def remove_image_suffix(name: str) -> str:
    """Return `name` without its suffix, if that is an image's."""
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else name


def _get_component_key(part: str) -> tuple[str, ...]:
    """Return the words of `part` without role words such as "mask", ETIS's prefix "p" and leading zeros."""
    words = [word for word in split_words(part) if word not in _ROLE_WORDS]
    if len(words) == 2 and words[0] == "p" and words[1].isdigit():
        del words[0]
    return tuple(word.lstrip("0") for word in words)


def _get_path_key(name: str) -> tuple[tuple[str, ...], ...]:
    return tuple(filter(None, map(_get_component_key, remove_image_suffix(name).split("/"))))


def get_name_key(name: str) -> tuple[str, ...]:
    """Return the part of the file name in `name` that an image and its mask have in common."""
    return _get_component_key(remove_image_suffix(name).rpartition("/")[2])


_KEY_FUNCTIONS: tuple[Callable[[str], object], ...] = (
    str,
    normalize_filename,
    lambda name: tuple(word for word in split_words(name) if word not in MASK_WORDS),
    _get_path_key,
    get_name_key,
)
