"""The progress of one video, from which processing continues after an interruption.

A video is processed in segments. A hidden directory holds each finished segment's summary and encoded video, and
`state.json`, which is written last and lists the segments.
"""

import base64
import hashlib
import io
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from endolens import __version__
from endolens.core.files import compute_fingerprint, install_write_hook, write_text
from endolens.core.validation import FrozenModel
from endolens.inference.video.summary import SegmentSummary
from endolens.workflows.predict.jobs import FRAME_FILENAME, InputJob

CHECKPOINTS_DIRECTORY = ".endolens-checkpoints"
_HASH_LENGTH = 16
_STATE_FILENAME, _ARRAY_KEY = "state.json", "__npy__"


class CheckpointState(FrozenModel):
    """Where processing continues."""

    identity: str
    """A hash of the input, its output paths and the package version."""
    segment_starts_s: list[float] = Field(default_factory=list)
    byte_count: int = 0
    """The total size of the segments' files, to detect one that is missing or truncated."""
    next_frame: int = 0
    last_time_s: float = 0
    """The time of the last analysed frame."""
    next_coco_s: float = 0
    stages: dict[str, Any] = Field(default_factory=dict)
    """The result of `get_state` for each stateful stage, such as the tracker."""


class VideoCheckpoint:
    """The checkpoint of `job`. `files` are its output paths, and `stride` is its frame stride."""

    def __init__(self, output_directory: Path, job: InputJob, files: dict[str, str], stride: int) -> None:
        self._output_directory, self._files, self._stride = output_directory, files, stride
        source_hash = hashlib.sha256(os.fsencode(job.source)).hexdigest()[:_HASH_LENGTH]
        self.directory = output_directory / CHECKPOINTS_DIRECTORY / source_hash
        identity = ascii((__version__, job.read_file_signature(), compute_fingerprint(job.path), files))
        self.state = CheckpointState(identity=hashlib.sha256(identity.encode()).hexdigest())

    def load_state(self) -> bool:
        """Load `state`, and return True, if it is of the same input and all files that it relies on are present."""
        with suppress(OSError, ValueError, RecursionError):
            text = (self.directory / _STATE_FILENAME).read_bytes()
            state = CheckpointState.model_validate(json.loads(text, object_hook=_decode_array))
            if state.identity == self.state.identity and self._has_files(state):
                self.state = state
                return True
        return False

    @contextmanager
    def open_directory(self) -> Iterator[None]:
        """Use `directory`, and then delete it, unless the process is interrupted. Its files are not outputs."""
        if not self.state.next_frame:
            _remove_checkpoint(self.directory)
        try:
            with install_write_hook(self.directory, lambda *_: None):
                yield
        except Exception:
            _remove_checkpoint(self.directory)
            raise
        _remove_checkpoint(self.directory)

    def get_segment_path(self, index: int, name: str) -> Path:
        """Return the path of the file `name` of the segment at `index`."""
        return self.directory / str(index) / name

    def commit_segment(self, summary: SegmentSummary, start_s: float, **values: Any) -> None:
        """Add the next segment, whose other files are complete. `values` are the fields of `state` after it."""
        index = len(self.state.segment_starts_s)
        write_text(self.get_segment_path(index, "summary.json"), json.dumps(summary.model_dump()))
        values["segment_starts_s"] = [*self.state.segment_starts_s, start_s]
        values["byte_count"] = self.state.byte_count + self._measure_segment(index)
        self.state = self.state.model_copy(update=values)
        write_text(self.directory / _STATE_FILENAME, json.dumps(dict(self.state), default=_encode_array))

    def read_summaries(self, state: CheckpointState | None = None) -> Iterator[SegmentSummary]:
        """Yield the summary of each segment of `state`, by default the current one."""
        for index in range(len((state or self.state).segment_starts_s)):
            yield SegmentSummary.model_validate(json.loads(self.get_segment_path(index, "summary.json").read_bytes()))

    def _measure_segment(self, index: int) -> int:
        return sum(path.stat().st_size for path in self.get_segment_path(index, "").iterdir())

    def _has_files(self, state: CheckpointState) -> bool:
        names = [image.path for summary in self.read_summaries(state) for image in summary.coco_images]
        frames = range(0, state.next_frame if "masks" in self._files else 0, self._stride)
        names += (f"{self._files['masks']}/{FRAME_FILENAME.format(frame)}" for frame in frames)
        byte_count = sum(map(self._measure_segment, range(len(state.segment_starts_s))))
        return byte_count == state.byte_count and all((self._output_directory / name).is_file() for name in names)


def remove_checkpoints(output_directory: Path, kept: Collection[VideoCheckpoint]) -> None:
    """Delete all checkpoints in `output_directory`, except for `kept`."""
    directories = (output_directory / CHECKPOINTS_DIRECTORY).glob("[0-9a-f]" * _HASH_LENGTH)
    for directory in set(directories) - {each.directory for each in kept}:
        _remove_checkpoint(directory)


def _remove_checkpoint(directory: Path) -> None:
    """Unlike `shutil.rmtree`, this uses full paths, so a system call trace shows that only outputs are deleted."""
    if directory.is_symlink():
        directory.unlink()
    for path in (*sorted(directory.rglob("*"), reverse=True), directory, directory.parent):
        with suppress(OSError):  # it is absent, or holds another video's checkpoint
            (os.rmdir if path.is_dir() else os.unlink)(path)


def _encode_array(value: Any) -> dict[str, str]:
    np.save(stream := io.BytesIO(), value, allow_pickle=False)
    return {_ARRAY_KEY: base64.b64encode(stream.getvalue()).decode()}


def _decode_array(value: dict[str, Any]) -> Any:
    """Indexing with an empty tuple turns a 0-dimensional array into a scalar, and leaves others as they are."""
    return np.load(io.BytesIO(base64.b64decode(value[_ARRAY_KEY])))[()] if _ARRAY_KEY in value else value
