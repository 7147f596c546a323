"""A video's ground truth, frame by frame: from a JSON file of boxes, or from a directory of masks."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
from pydantic import BaseModel, FiniteFloat

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.core.validation import validate_model
from endolens.datasets.formats.masks import Target, read_target
from endolens.datasets.labels import check_labels
from endolens.media.directories import list_image_files
from endolens.metrics.detection import MIN_REGION_PIXELS

_BOX_FILE_FORMAT = '{"width": W, "height": H, "frames": [[{"bbox": [x0, y0, x1, y1]}, ...], ...]}'


class _BoxAnnotation(BaseModel):
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    id: int | float | str | None = None


class _BoxFile(BaseModel):
    """Other tools write these files, so unknown keys are ignored."""

    width: int
    height: int
    frames: list[list[_BoxAnnotation]]


class FrameGroundTruth(NamedTuple):
    size: tuple[int, int]
    boxes: list[Box]
    ids: Sequence[str | None] = ()
    """Each box's identity across frames, where the file gives one."""
    ignored: Mask | None = None
    mask: Mask | None = None
    """None where the targets have boxes and no outlines."""

    @classmethod
    def from_target(cls, target: Target, plane_index: int = 0) -> Self:
        """Return the regions and the box labels of one plane of `target`."""
        mask = target.mask[plane_index] if target.mask.ndim == 3 else target.mask
        regions = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)[2][1:].tolist()
        boxes = [Box.from_rect(*rect) for *rect, area in regions if area >= MIN_REGION_PIXELS]
        labels = target.get_boxes(plane_index)
        return cls((mask.shape[1], mask.shape[0]), boxes + labels, (), target.ignored, None if labels else mask)


class VideoGroundTruth(NamedTuple):
    path: Path
    frame_count: int
    read_frame: Callable[[int], FrameGroundTruth]


def open_ground_truth(
    video: Path, path: Path | None = None, labels: Sequence[str] = (), ignore_labels: Sequence[str] = ()
) -> VideoGroundTruth:
    """Open `path`, or else NAME_boxes.json or NAME_masks/ beside `video`. The labels select from masks."""
    if not video.is_file():
        raise FileError(video, "no such file")
    if path is None:
        boxes, masks = (video.with_name(video.stem + suffix) for suffix in ("_boxes.json", "_masks"))
        if boxes.exists() == masks.exists():
            both = f"both {boxes.name} and" if boxes.exists() else f"neither {boxes.name} nor"
            raise FileError(video, f"{both} {masks.name}/ exist beside it; name its boxes or masks with --truth")
        path = boxes if boxes.exists() else masks
    if not path.exists():
        raise FileError(path, "no such file of boxes or directory of masks")
    check_labels(labels, ignore_labels)
    return _open_masks(path, labels, ignore_labels) if path.is_dir() else _open_boxes(path)


def _open_boxes(path: Path) -> VideoGroundTruth:
    try:
        record = validate_model(_BoxFile, json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"not a file of boxes ({error!s:.200}); the format is {_BOX_FILE_FORMAT}") from error
    size, frames = (record.width, record.height), []
    for index, items in enumerate(record.frames):
        boxes = [Box(*map(round, item.bbox)) for item in items]
        if outside := [list(box) for box in boxes if not box.compute_intersection_area(Box.from_size(*size))]:
            raise FileError(path, f"frame {index} has the box {outside[0]}; expected [x0, y0, x1, y1] inside the frame")
        frames.append(FrameGroundTruth(size, boxes, [None if item.id is None else str(item.id) for item in items]))
    return VideoGroundTruth(path, len(frames), frames.__getitem__)


def _open_masks(directory: Path, labels: Sequence[str], ignore_labels: Sequence[str]) -> VideoGroundTruth:
    paths: dict[int, Path] = {}
    for path in list_image_files(directory):
        if not (numbers := re.findall("[0-9]+", path.stem)):
            raise FileError(path, "a frame's mask needs the frame's number in its name, as in 000012.png")
        if (other := paths.setdefault(int(numbers[-1]), path)) != path:
            raise FileError(path, f"it has the same frame number as {other.name}; rename or remove one")
    if not paths:
        raise FileError(directory, "no masks here")
    first = min(paths)
    if missing := format_list(number for number in range(first, first + len(paths)) if number not in paths):
        raise FileError(directory, f"no mask for frames {missing}; a frame with no target needs an empty mask")

    def read_frame(index: int) -> FrameGroundTruth:
        return FrameGroundTruth.from_target(read_target(paths[first + index], labels, ignore_labels))

    return VideoGroundTruth(directory, len(paths), read_frame)
