"""Processing one input into its output files and its `InputResult`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endolens.core.files import write_bytes
from endolens.inference.predictor import Predictor
from endolens.media.images import write_image
from endolens.media.sources import Clip, MediaKind, open_clip
from endolens.results.mask_file import encode_mask
from endolens.results.records import (
    InputResult,
    list_finding_records,
    make_frame_record,
    make_thumbnail,
    save_coco_image,
)
from endolens.results.result import Result
from endolens.workflows.predict.checkpoint import VideoCheckpoint
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.settings import BatchSettings

ProgressFactory = Callable[[str, int | None, str], AbstractContextManager[Callable[[int], None]]]
"""The signature of `endolens.core.progress.track_progress`."""


def ignore_progress(label: str, total: int | None, unit: str) -> AbstractContextManager[Callable[[int], None]]:
    """The `ProgressFactory` that shows nothing."""
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class InputProcessor:
    """A callable that processes one `InputJob`."""

    predictor: Predictor
    output_directory: Path
    settings: BatchSettings
    progress: ProgressFactory = ignore_progress
    on_frame: Callable[[Result, "Clip | None"], None] | None = None
    """Called with each result and its video, which is None for a still. A video then always starts at frame 0."""

    def get_output_paths(self, job: InputJob) -> dict[str, str]:
        """Return the path of each of `job`'s outputs by `--save` choice, relative to `output_directory`."""
        return job.get_output_paths(self.settings.get_save_choices(job.kind, self.predictor.info.restores))

    def create_checkpoint(self, job: InputJob) -> VideoCheckpoint:
        """Return the checkpoint of the video `job`, with its state not loaded."""
        return VideoCheckpoint(self.output_directory, job, self.get_output_paths(job), self.settings.every)

    def __call__(self, job: InputJob) -> InputResult:
        """Write `job`'s files and return its result. A failure is returned as `error`, so that the batch continues."""
        signature, files = job.read_file_signature(), self.get_output_paths(job)
        process = self._process_video if job.kind is MediaKind.VIDEO else self._process_still
        try:
            fields = process(job, self.predictor.copy_with_redaction(self.settings.redact), files)
            return InputResult(source=job.source, kind=job.kind, file_signature=signature, files=files, **fields)
        except Exception as error:  # decoders raise many exception types on damaged files
            return job.make_failed_result(error)

    def _process_still(self, job: InputJob, predictor: Predictor, files: dict[str, str]) -> dict[str, Any]:
        result = predictor(job.path, restore="restored" in files, alone=False)
        if self.on_frame:
            self.on_frame(result, None)
        if "masks" in files:
            write_bytes(self.output_directory / files["masks"], encode_mask(result))
        for name, attribute in (("overlays", "overlay"), ("restored", "restored")):
            if name in files:
                write_image(self.output_directory / files[name], getattr(result, attribute))
        return {
            "coco_images": [save_coco_image(result, self.output_directory, files["coco"])] if "coco" in files else [],
            "findings": list_finding_records(result),
            "frame_records": [make_frame_record(result)] if self.settings.saves_frames else [],
            "problem": result.problem,
            "blanked_frame_count": int(result.is_blanked),
            "thumbnail": make_thumbnail(result, result.findings),
        }

    def _process_video(self, job: InputJob, predictor: Predictor, files: dict[str, str]) -> dict[str, Any]:
        from endolens.workflows.predict.video import VideoProcessor  # PyAV is slow to import

        def on_frame(result: Result) -> None:
            if self.on_frame:
                self.on_frame(result, clip)
            advance(self.settings.every)

        checkpoint = self.create_checkpoint(job)
        if self.on_frame is None:
            checkpoint.load_state()
        with (
            checkpoint.open_directory(),
            open_clip(job.path) as clip,
            self.progress(job.source, clip.frame_count, "frames") as advance,
        ):
            advance(checkpoint.state.next_frame)
            processor = VideoProcessor(predictor, clip, self.output_directory, files, self.settings, checkpoint)
            processor.process_frames(on_frame)
            return processor.write_outputs()
