"""Processing one video, a segment at a time, with a checkpoint after each."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from endolens.core.files import write_atomically, write_bytes
from endolens.inference.predictor import Predictor
from endolens.inference.video.redaction import BLANK_AFTER_S
from endolens.inference.video.smoothing import Smoother
from endolens.inference.video.summary import SegmentSummaryBuilder, merge_segments
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import Frame
from endolens.media.images import write_image
from endolens.media.sources import Clip
from endolens.media.video.remuxing import concatenate_videos, cut_video
from endolens.media.video.writer import open_video_writer
from endolens.results.mask_file import encode_mask
from endolens.results.records import TrackSummary, save_coco_image
from endolens.results.result import Result
from endolens.workflows.predict.checkpoint import VideoCheckpoint
from endolens.workflows.predict.jobs import FRAME_FILENAME
from endolens.workflows.predict.settings import BatchSettings

SEGMENT_FRAME_COUNT = 100
"""Analysed frames. An interruption loses fewer than this."""
COCO_INTERVAL_S = 1.0
"""Adjacent frames are near-duplicates, which are not worth annotating."""
CLIP_MARGIN_S = 1.0


class VideoProcessor:
    """Writes the outputs of `clip`, whose paths relative to `output_directory` are `files`, by `--save` choice."""

    def __init__(
        self,
        predictor: Predictor,
        clip: Clip,
        output_directory: Path,
        files: dict[str, str],
        settings: BatchSettings,
        checkpoint: VideoCheckpoint,
    ) -> None:
        self._clip, self._output_directory, self._files = clip, output_directory, files
        self._predictor, self._settings, self._checkpoint = predictor, settings, checkpoint
        self._frame_rate = clip.frame_rate / settings.every
        self._tracker = Tracker(settings.persistence_s, verifier=predictor.verifier)
        self._smoother = Smoother(predictor.classes) if settings.smoothing else None
        self._stages: dict[str, Tracker | Smoother] = {"tracker": self._tracker}
        self._stages |= {"smoother": self._smoother} if self._smoother else {}
        for name, state in checkpoint.state.stages.items():
            self._stages[name].set_state(state)
        self._attributes = {"restored": "restored_buffer"} if "restored" in files else {}
        """The attribute of `Result` that each video shows. Clips are cut from the overlay."""
        self._attributes |= {"overlays": "overlay_buffer"} if files.keys() & {"overlays", "clips"} else {}

    def process_frames(self, on_frame: Callable[[Result], None]) -> None:
        """Process the frames after the checkpoint. `on_frame` receives each result."""
        stream = self._predictor.stream_frames(
            dropwhile(self._is_before_warm_up, self._clip),
            self._tracker,
            restore="restored" in self._files,
            every=self._settings.every,
            smoother=self._smoother,
            first_frame=self._checkpoint.state.next_frame,
            renders_frames=bool(self._attributes),
        )
        with closing(stream):
            for first_result in stream:
                self._process_segment(chain([first_result], islice(stream, SEGMENT_FRAME_COUNT - 1)), on_frame)

    def write_outputs(self) -> dict[str, Any]:
        """Join the segments into the videos and the clips, and return the video's fields of `InputResult`."""
        checkpoint, keep_frames = self._checkpoint, self._settings.saves_frames
        fields = merge_segments(checkpoint.read_summaries(), float(1 / self._frame_rate), keep_frames=keep_frames)
        for name in self._attributes:
            path = self._output_directory / self._files[name] if name in self._files else checkpoint.directory / name
            starts_s = enumerate(checkpoint.state.segment_starts_s)
            concatenate_videos(path, ((checkpoint.get_segment_path(index, name), each) for index, each in starts_s))
            if name == "overlays" and "clips" in self._files:
                self._write_clips(path, fields["tracks"])
        return fields | {"damage": self._clip.decode_error}

    def _is_before_warm_up(self, frame: Frame) -> bool:
        """Redaction and motion depend on only the last few frames, so those are analysed again, with no output."""
        state, stride = self._checkpoint.state, self._settings.every
        return bool(frame.index % stride) or frame.time_s < state.last_time_s - BLANK_AFTER_S

    def _process_segment(self, results: Iterable[Result], on_frame: Callable[[Result], None]) -> None:
        state, pixel_aspect = self._checkpoint.state, self._clip.pixel_aspect  # known only after the first frame
        index, next_coco_s, coco_images, start_s = len(state.segment_starts_s), state.next_coco_s, [], None
        builder = SegmentSummaryBuilder(self._tracker, float(pixel_aspect), self._save_best_frame)
        with ExitStack() as stack:
            writers = {
                attribute: stack.enter_context(
                    open_video_writer(self._checkpoint.get_segment_path(index, name), self._frame_rate, pixel_aspect)
                )
                for name, attribute in self._attributes.items()
            }
            for result in results:
                assert result.frame is not None and result.time_s is not None
                start_s, filename = result.time_s if start_s is None else start_s, FRAME_FILENAME.format(result.frame)
                on_frame(result)
                for attribute, write_frame in writers.items():
                    write_frame(getattr(result, attribute), result.time_s - start_s)
                if "masks" in self._files:
                    write_bytes(self._output_directory / self._files["masks"] / filename, encode_mask(result))
                if "coco" in self._files and result.alarms and result.time_s >= next_coco_s:
                    path = f"{self._files['coco']}/{filename}"
                    coco_images.append(save_coco_image(result, self._output_directory, path))
                    next_coco_s = result.time_s + COCO_INTERVAL_S
                builder.add_result(result)
                position = {"next_frame": result.frame + self._settings.every, "last_time_s": result.time_s}
        assert start_s is not None
        summary = builder.build_summary(coco_images)
        stages = {name: stage.get_state() for name, stage in self._stages.items()}
        self._checkpoint.commit_segment(summary, start_s, **position, next_coco_s=next_coco_s, stages=stages)

    def _get_best_frame_path(self, frame: int | None) -> Path:
        assert frame is not None
        index = frame // (self._settings.every * SEGMENT_FRAME_COUNT)
        return self._checkpoint.get_segment_path(index, f"{frame}.jpg")

    def _save_best_frame(self, result: Result) -> None:
        if "clips" in self._files:
            write_image(self._get_best_frame_path(result.frame), result.overlay)

    def _write_clips(self, overlay_path: Path, tracks: Sequence[TrackSummary]) -> None:
        directory = self._output_directory / self._files["clips"]
        for track in tracks:
            intervals = ((start_s - CLIP_MARGIN_S, end_s + CLIP_MARGIN_S) for start_s, end_s in track.intervals)
            cut_video(directory / f"{track.track}.mp4", overlay_path, intervals)
            with write_atomically(directory / f"{track.track}.jpg") as temporary_path:
                shutil.copyfile(self._get_best_frame_path(track.best_frame), temporary_path)
