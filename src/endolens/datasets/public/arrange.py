"""Copying a user's downloads into the standard split, under their published names."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from endolens.core.errors import EndolensError, FileError
from endolens.core.files import PARTIAL_PREFIX
from endolens.core.names import format_list, get_absolute_path
from endolens.core.progress import track_progress
from endolens.datasets.pairing import MASK_WORDS, get_name_key, split_words
from endolens.datasets.public.catalogue import PUBLIC_SETS, PUBLIC_SOURCES, PublicSet
from endolens.media.directories import list_image_files

CopyPlan = dict[str, Path]
"""The source file for each relative path in a set's directory."""


@dataclass(frozen=True)
class ArrangementResult:
    """The result of `arrange_downloads`, by set name."""

    written: dict[str, int] = field(default_factory=dict)
    """The number of frames in each new set."""
    existing: list[str] = field(default_factory=list)
    """Sets whose directories already existed."""
    absent: list[str] = field(default_factory=list)
    """Sets whose sources were not among the downloads."""
    problems: list[str] = field(default_factory=list)
    """A message for each set that was not written because files are missing."""


class _DownloadIndex:
    def __init__(self, directories: Sequence[Path], skip: Sequence[Path]) -> None:
        self.files: dict[tuple[str, str], dict[tuple[str, ...], Path]] = defaultdict(dict)
        self.sequences: dict[int, list[Path]] = defaultdict(list)
        for directory in directories:
            if not directory.is_dir():
                raise FileError(directory, "not a directory; unpack each download and give its directory")
            for path in list_image_files(get_absolute_path(directory), skip):
                self._add_file(path)

    def _add_file(self, path: Path) -> None:
        parent_words = split_words(path.parent.name)
        if sequence := re.fullmatch(r"seq([0-9]+)_neg", path.parent.name):
            self.sequences[int(sequence[1])].append(path)
        elif (source := _find_source_key(path.parent)) and not {"bbox", "seq"}.intersection(parent_words):
            is_mask = MASK_WORDS.intersection(parent_words) or re.fullmatch(r"p[0-9]+", path.stem)
            self.files[source, "masks" if is_mask else "images"].setdefault(get_name_key(path.name), path)

    def plan_copies(self, public_set: PublicSet, source: str) -> tuple[CopyPlan, list[str]]:
        """Return the files of `public_set` that `source` has, and the names of those that it lacks."""
        copies, missing = {}, []
        roles = {"images": ""} if public_set.negative_sequences else {"images": "", "masks": public_set.mask_suffix}
        for name in public_set.read_frame_names():
            for role, suffix in roles.items():
                if path := self.files[source, role].get(get_name_key(name + suffix)):
                    copies[f"{role}/{name}{path.suffix.lower()}"] = path
                else:
                    missing.append(f"{role}/{name}")
        return copies, missing


@cache
def _find_source_key(directory: Path) -> str | None:
    """Return the source whose pattern matches the nearest ancestor of `directory`."""
    names, sources = [name.lower() for name in reversed(directory.parts)], PUBLIC_SOURCES.items()
    return next((key for name in names for key, source in sources if re.search(source.directory_pattern, name)), None)


def arrange_downloads(downloads: Sequence[Path], output: Path) -> ArrangementResult:
    """Copy each public set that is complete in the directories `downloads` to `output`. Nothing is overwritten."""
    index = _DownloadIndex(downloads, skip=[output / name for name in PUBLIC_SETS])
    result = ArrangementResult()
    for name, public_set in PUBLIC_SETS.items():
        plans = [index.plan_copies(public_set, source) for source in public_set.sources]
        copies, missing = min(plans, key=lambda plan: len(plan[1]))
        for number in public_set.negative_sequences if copies else ():
            copies |= {f"images/seq{number}/{path.name}": path for path in index.sequences.get(number, [])}
            missing += [] if number in index.sequences else [f"PolypGen's seq{number}_neg"]
        if (output / name).exists():
            result.existing.append(name)
        elif not copies or (public_set.negative_sequences and not index.sequences):
            result.absent.append(name)
        elif missing:
            result.problems.append(f"{name}: the download lacks {format_list(missing, 10)}; unpack or fetch it again")
        else:
            _copy_set(copies, output / name)
            result.written[name] = sum(destination.startswith("images/") for destination in copies)
    if len(result.absent) == len(PUBLIC_SETS):
        raise EndolensError(
            f"No public set was found in {format_list(downloads)}. Unpack each download and keep its directory name, "
            "such as Kvasir-SEG or TestDataset. `endolens datasets` lists the sources."
        )
    return result


def _copy_set(copies: CopyPlan, directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=directory.parent) as temporary_directory,
        track_progress(f"Copying {directory.name}", len(copies), "files") as advance,
    ):
        partial = Path(temporary_directory) / directory.name
        for destination, source in copies.items():
            (partial / destination).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, partial / destination)
            advance(1)
        partial.rename(directory)
