"""The tables of a whole batch: findings.csv, tracks.csv, procedures.csv, frames.csv and coco.json."""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from endolens.core.files import open_csv_writer
from endolens.results.coco_writer import open_coco_writer
from endolens.results.records import (
    FINDING_COLUMNS,
    FRAME_COLUMNS,
    PROCEDURE_COLUMNS,
    TRACK_COLUMNS,
    FrameRecord,
    InputResult,
)

FINDINGS_FILENAME, TRACKS_FILENAME, COCO_FILENAME = "findings.csv", "tracks.csv", "coco.json"
PROCEDURES_FILENAME, FRAMES_FILENAME = "procedures.csv", "frames.csv"

_CSV_TABLES: dict[str, tuple[Sequence[str], Callable[[InputResult], Iterable[Iterable[object]]]]] = {
    FINDINGS_FILENAME: (FINDING_COLUMNS, lambda result: result.findings),
    TRACKS_FILENAME: (TRACK_COLUMNS, lambda result: (track.to_row().values() for track in result.tracks)),
    PROCEDURES_FILENAME: (
        PROCEDURE_COLUMNS,
        lambda result: [result.to_procedure_row().values()] if result.procedure else [],
    ),
    FRAMES_FILENAME: (FRAME_COLUMNS, lambda result: map(FrameRecord.to_cells, result.frame_records)),
}
"""By file name: the header, and a function that returns an input's rows without `source`."""


def write_tables(
    directory: Path, filenames: Collection[str], results: Iterable[InputResult], class_names: Sequence[str]
) -> Generator[InputResult, None, None]:
    """Add each result to the tables in `filenames`, then yield it.

    The files appear when the generator is exhausted. `class_names` are the COCO categories.
    """
    with ExitStack() as stack:
        tables = [
            (stack.enter_context(open_csv_writer(directory / filename, header)), list_rows)
            for filename, (header, list_rows) in _CSV_TABLES.items()
            if filename in filenames
        ]
        if COCO_FILENAME in filenames:
            add_image = stack.enter_context(open_coco_writer(directory / COCO_FILENAME, *class_names))
        for result in results:
            for add_row, list_rows in tables:
                for row in list_rows(result):
                    add_row((result.source, *row))
            for image in result.coco_images:
                add_image(directory / image.path, image.size, image.annotations)
            yield result
