"""The images of a workspace's frames, redacted as `predict` redacts them."""

import threading
from collections import OrderedDict

from endolens.inference.predictor import Predictor
from endolens.inference.redaction import classify_visible_area, find_visible_area
from endolens.media.buffers import ImageBuffer
from endolens.media.images import encode_image
from endolens.media.resizing import fit_size
from endolens.results.records import THUMBNAIL_SIZE
from endolens.results.redaction import redact_buffer
from endolens.workspace.predictions import PredictionTables
from endolens.workspace.source_files import SourceReader
from endolens.workspace.store import SourceRecord, Workspace

MAX_OPEN_READER_COUNT = 3


class FrameImages:
    """Reads and renders frames, with the decoders of the latest sources kept open. Thread-safe."""

    def __init__(self, workspace: Workspace, predictor: Predictor) -> None:
        self._workspace, self._predictor, self._mutex = workspace, predictor, threading.Lock()
        self._readers = OrderedDict[int, SourceReader]()

    def close(self) -> None:
        """Close the decoders."""
        with self._mutex:
            while self._readers:
                self._readers.popitem()[1].close()

    def read_buffer(self, source: SourceRecord, index: int) -> ImageBuffer:
        """Return a frame without redaction, for the model. Raises FileError."""
        with self._mutex:
            reader = self._readers.pop(source.id, None) or SourceReader(self._workspace, source)
            self._readers[source.id] = reader
            if len(self._readers) > MAX_OPEN_READER_COUNT:
                self._readers.popitem(last=False)[1].close()
            return reader.read_frame(index)

    def render_frame(self, source: SourceRecord, index: int, *, restore: bool = False) -> ImageBuffer:
        """Return a frame as it may be shown or saved. `restore` runs the model on it, if the model restores."""
        original = buffer = self.read_buffer(source, index)
        if restore:
            buffer = self._predictor.copy_with_redaction(False)(original).restored_buffer or original
        if not self._predictor.redact:
            return buffer
        frame = PredictionTables(self._workspace, source).get_frame(index)
        if frame.is_blanked:
            return redact_buffer(buffer, None)
        if frame.in_body_box is None:  # imported, or analysed with --no-redact
            return redact_buffer(buffer, classify_visible_area(original))
        return redact_buffer(buffer, find_visible_area(original, frame.in_body_box))

    def encode_thumbnail(self, source: SourceRecord, index: int) -> bytes:
        """Return a small JPEG image of a frame's field of view."""
        tables = PredictionTables(self._workspace, source)
        if stored := tables.get_thumbnail(index):
            return stored
        field = tables.get_frame(index).field
        size = fit_size(max(1, round(field.size[0] * source.pixel_aspect)), field.size[1], THUMBNAIL_SIZE)
        return encode_image(self.render_frame(source, index).crop_and_resize(field, *size), ".jpg", 72)
