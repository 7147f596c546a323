"""A workspace's reviewed frames as a dataset, for `train` and `evaluate`."""

import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from endolens.core.arrays import Pixels
from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.datasets.folder import open_path
from endolens.datasets.formats.shapes.annotation import BitmapGeometry, LabelledShape, ShapeAnnotation
from endolens.datasets.labels import LabelSelection
from endolens.datasets.samples import Dataset, ImageHeader, Sample
from endolens.media.sources import MediaKind
from endolens.workspace.consensus import load_review
from endolens.workspace.regions import ReviewedRegion, pack_mask, unpack_mask
from endolens.workspace.review import Review
from endolens.workspace.source_files import SourceReader, locate_file
from endolens.workspace.store import SourceRecord, Workspace, is_workspace

FRAME_INTERVAL_S = 1.0
MAX_STRETCH_FRAME_COUNT = 100
"""Otherwise one long target-free stretch would outnumber every outlined frame."""


class SharedFrameReader:
    """Reads any frame of the workspace in `directory`, from any thread. Each thread keeps one source open."""

    def __init__(self, directory: Path) -> None:
        resources = ExitStack()
        self.workspace, self._thread_state = resources.enter_context(Workspace(directory)), threading.local()
        weakref.finalize(self, resources.close)  # a Dataset has no close method

    def read_frame(self, source: SourceRecord, index: int) -> Pixels:
        """Return the frame at `index` of `source` as (H, W, 3) RGB uint8. Raises FileError."""
        state = self._thread_state
        if getattr(state, "source_id", None) != source.id:
            state.reader, state.source_id = SourceReader(self.workspace, source), source.id
        reader: SourceReader = state.reader
        return reader.read_frame(index).rgb


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkspaceSample(Sample):
    """One frame of `source`. It is decoded in place, so no unredacted copy is written."""

    source: SourceRecord
    frame: int
    reader: SharedFrameReader = field(repr=False)

    def read_header(self) -> ImageHeader:
        return ImageHeader((self.source.height, self.source.width), 1)

    def read_images(self) -> tuple[Pixels, None]:
        return self.reader.read_frame(self.source, self.frame), None


def open_path_or_workspace(path: Path, selection: LabelSelection, unlabelled: bool) -> Dataset:
    """An `opener` for `open_datasets` that also reads workspaces, as all their readers agree at this moment.

    Raises:
        FileError: If `path` is a workspace without a reviewed frame.
    """
    if not is_workspace(path):
        return open_path(path, selection, unlabelled)
    reader = SharedFrameReader(path)
    dataset = Dataset(path.name, path, [], category_names=list(reader.workspace.class_names))
    sources, unused, disputed, accepted_count = reader.workspace.list_sources(), [], [], 0
    for source, name in zip(sources, _name_sources(sources), strict=True):
        review = load_review(reader.workspace, source)
        if review.disputed_tracks or review.disputed_frames:
            disputed.append(source.name)
        try:
            samples, count = _create_samples(review, name, reader, dataset, selection)
        except FileError as error:
            dataset.problems.append(str(error))
            continue
        dataset.samples.extend(samples)
        accepted_count += count
        unused += [] if samples else [source.name]
    dispute_note = f"unsettled differences between readers are left out, in {format_list(disputed, 5)}"
    if not (dataset.samples or dataset.problems):
        cause = "nothing in this workspace has been reviewed, and predictions are not ground truth"
        remedy = "confirm, reject or outline findings in `endolens serve --workspace`"
        raise FileError(path, f"{cause}; {remedy}" + f" ({dispute_note})" * bool(disputed))
    if disputed:
        dataset.notes.append(dispute_note)
    if unused:
        dataset.notes.append(f"{len(unused)} of {len(sources)} files have no reviewed frame: {format_list(unused, 5)}")
    if accepted_count:
        cause = f"{accepted_count} frames have the model's own outlines, confirmed but not redrawn"
        dataset.notes.append(f"{cause}, so their Dice favours that model")
    return dataset


def list_workspace_classes(paths: Iterable[Path]) -> list[str]:
    """Return the distinct class names of those `paths` that are workspaces."""
    names: list[str] = []
    for path in filter(is_workspace, paths):
        with Workspace(path) as workspace:
            names += workspace.class_names
    return list(dict.fromkeys(names))


def _name_sources(sources: list[SourceRecord]) -> list[str]:
    """Return a unique name for each of `sources`: without its suffix, and with its id where that is needed."""
    # A sample's name becomes a path below an output directory.
    names = ["/".join(part for part in re.split(r"[/\\]", each.name) if part.strip(".")) for each in sources]
    stems = [name.removesuffix(PurePosixPath(name).suffix) for name in names]
    counts = Counter(stems)
    return [stem if counts[stem] == 1 else f"{stem}#{each.id}" for stem, each in zip(stems, sources, strict=True)]


def _create_samples(
    review: Review, name: str, reader: SharedFrameReader, dataset: Dataset, selection: LabelSelection
) -> tuple[list[Sample], int]:
    """Return a sample for each reviewed frame, and how many of them have outlines that no reader drew."""
    if not (indices := review.list_reviewed_frames(FRAME_INTERVAL_S, MAX_STRETCH_FRAME_COUNT)):
        return [], 0
    source, samples, accepted_count = review.source, list[Sample](), 0
    file, is_video = locate_file(reader.workspace, source), source.kind is MediaKind.VIDEO
    for index in indices:
        regions = review.get_frame(index).kept_regions
        accepted_count += not all(region.is_drawn for region in regions)
        annotation = ShapeAnnotation(dataset.directory, list(map(_to_shape, regions)), selection)
        sample_name, group = (f"{name}/{index:06}", name) if is_video else (name, None)
        samples.append(
            WorkspaceSample(sample_name, file, annotation, group=group, source=source, frame=index, reader=reader)
        )
    return samples, accepted_count


def _to_shape(region: ReviewedRegion) -> LabelledShape:
    decode = partial(unpack_mask, pack_mask(region.region), region.box)  # compressed, since every frame is kept
    return LabelledShape(region.class_name, BitmapGeometry(region.box.x0, region.box.y0, decode))
