"""The stored result of each input: enough to write the tables and the report without decoding the input again."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from endolens.core.arrays import Box, Pixels
from endolens.core.validation import FrozenModel
from endolens.media.images import encode_image, write_image
from endolens.media.resizing import fit_size
from endolens.media.sources import MediaKind
from endolens.results.coco_writer import create_region_annotation
from endolens.results.findings import Finding
from endolens.results.packed_rows import PackedRows
from endolens.results.quality import Quality
from endolens.results.result import OUT_OF_BODY, Result

THUMBNAIL_SIZE = 320
OUTLINE_SCALE = 1000


class FindingRecord(NamedTuple):
    """A row of findings.csv, without `source`."""

    frame: int
    time_s: float | None
    track: int | None
    confidence: float
    x0: int
    y0: int
    x1: int
    y1: int
    area_fraction: float
    class_name: str


FINDING_COLUMNS = ("source", *FindingRecord._fields[:-1], "class")


class FrameRecord(NamedTuple):
    """One analysed frame."""

    frame: int
    time_s: float | None
    in_body: bool | None
    """None for a frame that has no field of view, until the neighbouring frames decide it."""
    readings: list[float] | None
    """The fields of `Quality`. None for an out-of-body frame."""
    problem: str | None
    scene: str | None
    cecum_probability: float

    def to_cells(self) -> tuple[object, ...]:
        """Return the row of frames.csv, without `source`."""
        readings = self.readings if self.in_body and self.readings else [None] * len(Quality._fields)
        return self.frame, self.time_s, int(bool(self.in_body)), *readings, self.problem, self.scene


FRAME_COLUMNS = ("source", "frame", "time_s", "in_body", *Quality._fields, "problem", "scene")


class ProcedureSummary(FrozenModel):
    """A video's times in seconds. A record of version 1 has only `duration_s`."""

    duration_s: float
    in_body_s: float | None = None
    usable_s: float | None = None
    """The in-body time with no quality problem."""
    cecum_s: float | None = None
    """An estimate of when the cecum was reached. None without evidence."""
    withdrawal_s: float | None = None
    """An estimate: the in-body time after `cecum_s`."""


PROCEDURE_COLUMNS = ("source", *ProcedureSummary.model_fields, "track_count")


class Thumbnail(FrozenModel):
    """The field of view as JPEG data URLs, redacted if the result is."""

    original: str
    restored: str | None
    outlines: list[str]
    """An SVG path for each class, in a square of size OUTLINE_SCALE."""


class TrackSummary(FrozenModel):
    """A row of tracks.csv, without `source`, and the thumbnail of the track's best frame."""

    track: int
    start_frame: int
    end_frame: int
    start_s: float
    alarm_s: float
    end_s: float
    frames: int
    best_frame: int
    best_s: float
    confidence: float
    area_fraction: float
    class_name: str
    intervals: list[tuple[float, float]] = Field(default_factory=list)
    """The start and end time of each period in view."""
    thumbnail: Thumbnail | None = None

    def to_row(self) -> dict[str, Any]:
        """Return the values by column name."""
        return self.model_dump(exclude={"class_name", "intervals", "thumbnail"}) | {"class": self.class_name}


TRACK_COLUMNS = ("source", *list(TrackSummary.model_fields)[:-3], "class")


class CocoImage(FrozenModel):
    """An image saved for coco.json: its path relative to the output directory, (width, height) and annotations."""

    path: str
    size: tuple[int, int]
    annotations: list[dict[str, Any]]


class InputResult(FrozenModel):
    """The result of one still or video."""

    source: str
    kind: MediaKind
    file_signature: list[int] = Field(default_factory=list)
    """The input's size and modification time, to detect a change."""
    error: str = ""
    damage: str = ""
    """The decode error, if only part of the input was analysed."""
    files: dict[str, str] = Field(default_factory=dict)
    """For each `--save` choice, the path relative to the output directory."""
    findings: PackedRows[FindingRecord] = PackedRows(FindingRecord)
    frame_records: PackedRows[FrameRecord] = PackedRows(FrameRecord)
    """Empty without `--save frames`."""
    coco_images: list[CocoImage] = Field(default_factory=list)
    thumbnail: Thumbnail | None = None
    problem: str | None = None
    """A still's `Result.problem`."""
    frames: int = 0
    duration_s: float = 0
    procedure: ProcedureSummary | None = None
    tracks: list[TrackSummary] = Field(default_factory=list)
    poor_stretches: list[tuple[float, float, str]] = Field(default_factory=list)
    """The start time, end time and `Result.problem` of each low-quality or out-of-body interval."""
    viewport: dict[str, float] = Field(default_factory=dict)
    """A video's median field of view: `x`, `y`, `width` and `height` as fractions of the frame, and `aspect`."""
    blanked_frame_count: int = 0
    """The number of analysed frames that were blanked as out-of-body. 0 or 1 for a still."""
    decision_keys: dict[str, str] = Field(default_factory=dict, exclude=True)
    """The source name and the report identifier under which a browser stored this video's decisions."""

    def to_procedure_row(self) -> dict[str, Any]:
        """Return a video's row of procedures.csv by column name, without `source`."""
        assert self.procedure is not None
        return self.procedure.model_dump() | {"track_count": len(self.tracks)}


def list_finding_records(result: Result) -> list[FindingRecord]:
    """Return a record for each of `result.findings`. A still is frame 0, and has no time or track."""
    return [
        FindingRecord(
            *_get_position(result),
            each.track,
            round(each.confidence, 4),
            *each.box,
            round(each.area_fraction, 6),
            each.class_name,
        )
        for each in result.findings
    ]


def make_frame_record(result: Result) -> FrameRecord:
    """Return the record of `result`. A frame is out-of-body if it is classified so, or if redaction blanked it."""
    position, scene = _get_position(result), result.scene
    if result.is_blanked or (scene and not scene.is_in_body):
        return FrameRecord(*position, False, None, OUT_OF_BODY, scene.name if scene else None, 0)
    readings, problem = [round(float(reading), 3) for reading in result.quality], result.quality.problem
    if scene is None:
        return FrameRecord(*position, None, readings, problem, None, 0)
    return FrameRecord(*position, True, readings, problem, scene.name, round(scene.cecum_probability, 3))


def _get_position(result: Result) -> tuple[int, float | None]:
    return result.frame or 0, None if result.time_s is None else round(result.time_s, 4)


def save_coco_image(result: Result, output_directory: Path, path: str) -> CocoImage:
    """Save `result.image` to the relative `path` as PNG, since annotation tools differ on rotation, TIFF and DICOM."""
    write_image(output_directory / path, result.image)
    size = result.buffer.width, result.buffer.height
    annotations = [
        create_region_annotation(each.region, each.box[:2], size, each.confidence, each.class_index)
        for each in result.findings
    ]
    return CocoImage(path=path, size=size, annotations=annotations)


def to_jpeg_url(data: bytes) -> str:
    """Return the data URL of a JPEG file's bytes."""
    return "data:image/jpeg;base64," + base64.b64encode(data).decode()


def make_thumbnail(result: Result, findings: list[Finding], pixel_aspect: float = 1) -> Thumbnail:
    """Return a thumbnail that outlines `findings`. It uses `result.network_input`, to avoid full-resolution work."""
    width, height = result.field.size
    size = fit_size(max(1, round(width * pixel_aspect)), height, THUMBNAIL_SIZE)

    def encode_url(image: Pixels) -> str:
        redacted = result.redact_crop(np.asarray(cv2.resize(image, size), np.uint8), result.field)
        return to_jpeg_url(encode_image(redacted, ".jpg", quality=72))

    image, residual = result.network_input, result.restoration_residual
    restored = None if residual is None else encode_url(np.asarray(cv2.add(image, residual, dtype=cv2.CV_8U)))
    paths = make_outline_paths(findings, result.field, len(result.class_names))
    return Thumbnail(original=encode_url(image), restored=restored, outlines=paths)


def make_outline_paths(findings: Iterable[Finding], field: Box, class_count: int) -> list[str]:
    """Return an SVG path for each class, with `field` mapped to a square of size OUTLINE_SCALE."""
    scale = OUTLINE_SCALE / np.array(field.size)
    paths = [""] * class_count
    for finding in findings:
        for outline in finding.outlines:
            polygon = cv2.approxPolyDP(((outline + 0.5 - field[:2]) * scale).astype(np.int32), 2, True)
            paths[finding.class_index] += f"M{' '.join(map(str, polygon.ravel().tolist()))}Z"
    return paths
