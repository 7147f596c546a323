"""The edits that a reader can make, as the body of `POST /api/workspace/sources/ID/edits`."""

from collections.abc import Sequence
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import AfterValidator, ConfigDict, Field

from endolens.core.arrays import Box, Mask
from endolens.core.errors import UsageError
from endolens.core.validation import FrozenModel
from endolens.workspace.regions import Decision, decode_runs

MAX_COORDINATE = 10**6
_SUBPIXEL_BITS = 4

Index = Annotated[int, Field(ge=0, lt=2**31)]
Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
Note = Annotated[str, Field(max_length=10_000), AfterValidator(lambda text: text.replace("\0", ""))]


class RegionInput(FrozenModel):
    """A mask as `counts`, the run lengths over `box`. Other keys are ignored, so a response's region is valid."""

    model_config = ConfigDict(extra="ignore")

    class_index: Index = 0
    track: Index | None = None
    box: tuple[Index, Index, Index, Index]
    counts: list[Index]

    def decode_mask(self, width: int, height: int) -> Mask:
        """Return the mask over `box`. Raises UsageError unless it fits a frame of `width` by `height`."""
        box = Box(*self.box)
        if not (box.x0 < box.x1 <= width and box.y0 < box.y1 <= height and sum(self.counts) == box.area):
            raise UsageError(
                f"box {list(box)} must lie in the {width}x{height} frame, and counts must sum to its area."
            )
        return decode_runs(self.counts, box)


class DrawnShape(FrozenModel):
    """A brush stroke, a polygon, or two corners of a box. The pixel (0, 0) covers the coordinates from 0 to 1."""

    kind: Literal["stroke", "polygon", "box"]
    points: Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1, max_length=20_000)]
    radius: Annotated[float, Field(gt=0, le=5000)] = 1

    @property
    def box(self) -> Box:
        """The bounding box of `points`."""
        return Box(*np.rint([*np.min(self.points, axis=0), *np.max(self.points, axis=0)]).astype(int).tolist())

    def rasterise_mask(self, width: int, height: int) -> Mask:
        """Return the (`height`, `width`) mask of a stroke or a polygon."""
        plane = np.zeros((height, width), np.uint8)
        points = np.rint(np.subtract(self.points, 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        if self.kind == "polygon":
            cv2.fillPoly(plane, [points], (1,), shift=_SUBPIXEL_BITS)
        else:  # the last point is repeated, so that a single point gives a disc
            path, thickness = np.vstack([points, points[-1:]]), max(1, round(2 * self.radius))
            cv2.polylines(plane, [path], False, (1,), thickness, shift=_SUBPIXEL_BITS)
        return plane.view(bool)


class BaseEdit(FrozenModel):
    """The fields of every edit."""

    model_config = ConfigDict(allow_inf_nan=False)

    revision: Index = 0
    """The revision that the reader saw. The edit is refused if it would overwrite a later change."""
    request_id: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """Makes the edit idempotent, so that a client can retry it."""


class SetTrack(BaseEdit):
    """Sets the fields that are given."""

    action: Literal["set_track"] = "set_track"
    track: Index
    decision: Decision | None = None
    note: Note = ""
    class_index: Index = 0


class MergeTracks(BaseEdit):
    """Merges `tracks` into the first of them."""

    action: Literal["merge_tracks"] = "merge_tracks"
    tracks: Annotated[list[Index], Field(min_length=2)]


class SplitTrack(BaseEdit):
    """Moves `frame` and the later frames of `track` to a new track."""

    action: Literal["split_track"] = "split_track"
    track: Index
    frame: Index


class AddTrack(BaseEdit):
    """Adds a lesion that the model missed."""

    action: Literal["add_track"] = "add_track"
    frame: Index
    end_frame: Index | None = None
    class_index: Index = 0
    note: Note = ""


class SetOutlines(BaseEdit):
    """Replaces all regions of `frame`. None restores the model's."""

    action: Literal["set_outlines"] = "set_outlines"
    frame: Index
    regions: list[RegionInput] | None


class FrameOutlines(FrozenModel):
    """The regions of one frame. Other keys are ignored, so a propagation's proposal is valid."""

    model_config = ConfigDict(extra="ignore")

    frame: Index
    regions: list[RegionInput]


class AddOutlines(BaseEdit):
    """Replaces the regions of the same tracks in several frames, and keeps those of other tracks."""

    action: Literal["add_outlines"] = "add_outlines"
    frames: Annotated[Sequence[FrameOutlines], Field(min_length=1, max_length=1000)]


class DrawOutline(BaseEdit):
    """Adds `shape` to the region of `track`, or erases it. None is a new region or, when erasing, every region."""

    action: Literal["draw"] = "draw"
    frame: Index
    track: Index | None = None
    class_index: Index = 0
    mode: Literal["add", "erase"] = "add"
    shape: DrawnShape


class SetTargetFree(BaseEdit):
    """Marks an inclusive range of frames as free of the target, or removes that mark."""

    action: Literal["set_target_free"] = "set_target_free"
    start_frame: Index
    end_frame: Index
    is_free: bool = True


class SetMark(BaseEdit):
    """Sets or clears a time mark."""

    action: Literal["set_mark"] = "set_mark"
    name: Literal["cecum", "withdrawal_start", "withdrawal_end"]
    time_s: Annotated[float, Field(ge=0)] | None


class SettleDifference(BaseEdit):
    """Adopts the answer of `chosen_reader` to a difference."""

    action: Literal["settle"] = "settle"
    kind: str
    key: str
    chosen_reader: str


class UndoChange(BaseEdit):
    """Restores the values that a change replaced. Undoing an undo is a redo."""

    action: Literal["undo"] = "undo"
    change_id: Index


Edit = (
    SetTrack
    | MergeTracks
    | SplitTrack
    | AddTrack
    | SetOutlines
    | AddOutlines
    | DrawOutline
    | SetTargetFree
    | SetMark
    | SettleDifference
    | UndoChange
)
