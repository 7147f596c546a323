"""Writing the synthetic clip and stills from it into a directory, and predicting on them there."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from endolens.core.files import install_write_hook, write_atomically
from endolens.core.output_directory import OutputDirectory, open_output_directory
from endolens.inference.predictor import Predictor
from endolens.media.buffers import RgbBuffer
from endolens.media.images import write_image
from endolens.media.sources import MediaKind
from endolens.media.video.writer import open_video_writer
from endolens.results.tables import FINDINGS_FILENAME, PROCEDURES_FILENAME, TRACKS_FILENAME
from endolens.synthetic.clip import FRAME_COUNT, FRAME_RATE, render_synthetic_frames
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.journal import JOURNAL_FILENAME
from endolens.workflows.predict.outputs import REPORT_FILENAME
from endolens.workflows.predict.processing import InputProcessor, ProgressFactory, ignore_progress
from endolens.workflows.predict.run import BatchSummary, run_batch
from endolens.workflows.predict.settings import BatchSettings

NOTICE = (
    "This clip and its stills are synthetic: a program drew them, and they show no patient. "
    "The predictions are real, but say nothing about accuracy on real procedures."
)
CLIP = "input/synthetic-colonoscopy.mp4"
STILLS = {
    0: "input/synthetic-no-polyp.png",
    60: "input/synthetic-blur.png",
    95: "input/synthetic-fog.png",
    130: "input/synthetic-glare.png",
    149: "input/synthetic-clear.png",
}
"""By frame index."""
_VERSION_1_CHECKSUMS = ".endolens-demo.sha256"
_STAGING_PREFIX = ".endolens-demo-draft-"


def run_demo(predictor: Predictor, output_directory: Path, progress: ProgressFactory = ignore_progress) -> BatchSummary:
    """Write the synthetic inputs and their predictions to `output_directory`, and return the batch's summary."""
    processor = InputProcessor(predictor, output_directory, BatchSettings(notice=NOTICE))
    kinds = {CLIP: MediaKind.VIDEO} | dict.fromkeys(STILLS.values(), MediaKind.STILL)
    jobs = [InputJob(output_directory / name, kind, Path(name).name, Path(name).stem) for name, kind in kinds.items()]
    output_names = [name for job in jobs for name in processor.get_output_paths(job).values()]
    output_names += [FINDINGS_FILENAME, TRACKS_FILENAME, PROCEDURES_FILENAME, REPORT_FILENAME, JOURNAL_FILENAME]
    with _stage_outputs(output_directory, [*kinds, *output_names]) as staging_directory:
        _write_inputs(staging_directory, progress)
        inputs = [staging_directory / name for name in kinds]
        summary = run_batch(predictor, inputs, staging_directory, processor.settings, progress=progress)
    return replace(summary, report=output_directory / REPORT_FILENAME)


def _write_inputs(output_directory: Path, progress: ProgressFactory) -> None:
    with (
        open_video_writer(output_directory / CLIP, Fraction(FRAME_RATE), quantizer=20) as write_frame,
        progress("Drawing", FRAME_COUNT, "frames") as advance,
    ):
        for index, frame in enumerate(render_synthetic_frames()):
            write_frame(RgbBuffer(frame.pixels), frame.time_s)
            if index in STILLS:
                write_image(output_directory / STILLS[index], frame.pixels)
            advance(1)


@contextmanager
def _stage_outputs(output_directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a hidden directory to write `names` in. They then replace an earlier demo's, if those are unmodified."""
    with open_output_directory(output_directory, "demo", overwrite=True) as output:
        _import_version_1_checksums(output, names)
        output.check_files(names)
        for stale_directory in output_directory.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=output_directory) as temporary_name:
            staging_directory = output_directory / Path(temporary_name).name / "demo"
            with install_write_hook(
                staging_directory.parent, lambda *_: None
            ):  # keeps staged files out of the manifest
                yield staging_directory
            output.prepare_files(names)
            (output_directory / _VERSION_1_CHECKSUMS).unlink(missing_ok=True)
            for name in names:
                if (staging_directory / name).exists():
                    with write_atomically(output_directory / name) as temporary_path:
                        (staging_directory / name).replace(temporary_path)


def _import_version_1_checksums(output: OutputDirectory, names: Sequence[str]) -> None:
    """That file has the format of sha256sum."""
    if (path := output.path / _VERSION_1_CHECKSUMS).is_file():
        lines = (line.partition("  ") for line in path.read_text("utf-8", errors="replace").splitlines())
        output.manifest.add_entries((name, checksum) for checksum, _, name in lines if name in names)
