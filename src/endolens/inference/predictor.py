"""The predictor, which takes images of any size and returns results at that size."""

import copy
import itertools
import os
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image

from endolens.core.arrays import Box, Pixels
from endolens.core.errors import UsageError
from endolens.core.parallel import map_in_order
from endolens.inference.redaction import find_visible_area
from endolens.inference.runtimes.base import Runtime, open_runtime
from endolens.inference.scenes import LazyScene
from endolens.inference.video import redaction as video_redaction
from endolens.inference.video.motion import MotionLink, generate_motion_links
from endolens.inference.video.smoothing import Smoother
from endolens.inference.video.tracking import PERSISTENCE_S, Tracker
from endolens.inference.video.verification import Verifier
from endolens.media.buffers import Frame, ImageBuffer, RgbBuffer
from endolens.media.field_of_view import detect_field_of_view
from endolens.media.images import MAX_PIXELS, to_rgb
from endolens.media.sources import open_clip, read_still
from endolens.results.findings import find_class_regions
from endolens.results.result import Result

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | Pixels | ImageBuffer


def load(
    model: str | os.PathLike[str] = "lite",
    *,
    device: str = "auto",
    threshold: float | None = None,
    min_confidence: float | None = None,
    crop: bool | None = None,
    threads: int | None = None,
    verify: str | os.PathLike[str] | None = None,
) -> "Predictor":
    """Return a predictor.

    Args:
        model: A bundled model's name, a run directory or a model file.
        device: `auto`, `cpu`, `cuda`, `cuda:N`, `mps`, `coreml`, `directml` or `directml:N`.
        threshold: The probability above which a pixel belongs to a region. By default each class's own.
        min_confidence: The lowest confidence of a finding. By default each class's own.
        crop: Whether the network's input is the field of view, not the whole frame. By default as in training.
        threads: The number of cores to use. By default all that the process may use.
        verify: A second model, such as `large`, that checks each track and checks and redraws a still's findings.
    """
    predictor = Predictor(open_runtime(model, device, threads), crop).copy_with_thresholds(threshold, min_confidence)
    if verify is not None and verify != "none":
        predictor.verifier = Verifier(open_runtime(verify, device, threads), predictor.class_names)
    return predictor


class Predictor:
    """Runs a model on images and video. Created by `endolens.load`. Thread-safe."""

    def __init__(self, runtime: Runtime, crop: bool | None = None) -> None:
        self.runtime, self.info = runtime, runtime.info
        self.crop = self.info.crop if crop is None else crop
        self.classes = self.info.classes
        """The name, threshold and minimum confidence of each class."""
        self.class_names = tuple(spec.name for spec in self.classes)
        self.redact = False
        self.verifier: Verifier | None = None

    def copy_with_thresholds(self, threshold: float | None = None, min_confidence: float | None = None) -> "Predictor":
        """Return a predictor with the same loaded model and these values for every class. None changes nothing."""
        if threshold is not None and not 0 < threshold < 1:
            raise UsageError(f"threshold must be above 0 and below 1, got {threshold}.")
        if min_confidence is not None and not 0 <= min_confidence < 1:
            raise UsageError(f"min_confidence must be at least 0 and below 1, got {min_confidence}.")
        values = {"threshold": threshold, "min_confidence": min_confidence}
        overrides = {name: float(value) for name, value in values.items() if value is not None}
        predictor = copy.copy(self)
        predictor.classes = tuple(spec.model_copy(update=overrides) for spec in self.classes)
        return predictor

    def copy_with_redaction(self, redact: bool = True) -> "Predictor":
        """Return a predictor with the same loaded model. With `redact`, its results' images are redacted.

        They are black outside the scope's image. An out-of-body frame is all black, and has no findings.
        """
        predictor = copy.copy(self)
        predictor.redact = redact
        return predictor

    def __call__(self, image: ImageLike, *, restore: bool = True, alone: bool = True) -> Result:
        """Return the result of one image.

        Args:
            image: A path, a PIL image or an (H, W, 3) RGB uint8 array.
            restore: False skips restoration.
            alone: False uses one core, which gives more throughput when several threads call concurrently.
        """
        result = self._add_findings(self._run_network(_to_buffer(image), restore, alone))
        if self.verifier:
            result.findings = self.verifier.redraw_findings(result, alone=alone)
        return result

    def _run_network(self, buffer: ImageBuffer, restore: bool, alone: bool, link: MotionLink | None = None) -> Result:
        """Return a result that has the network's outputs and no findings yet."""
        input_size, restore = self.info.input_size, restore and self.info.restores
        scope_box = detect_field_of_view(buffer) if self.crop or self.redact else None
        field = scope_box if self.crop else Box.from_size(buffer.width, buffer.height)
        if field is None:  # no scope image; `network_input` must not show the rest, such as a patient panel
            return replace(
                Result.make_empty(buffer, self.class_names, input_size, restore=restore), is_redacted=self.redact
            )
        network_input = buffer.crop_and_resize(field, input_size, input_size)
        get_scene = LazyScene(buffer, scope_box or field, network_input if self.crop else None)
        if self.redact and scope_box and not get_scene().is_in_body:
            empty = Result.make_empty(buffer, self.class_names, input_size, restore=restore)
            return replace(empty, get_scene=get_scene).make_blank()
        if link:
            link.set_crop(network_input, field)
        outputs = self.runtime.run(network_input, restore=restore, alone=alone)
        result = Result([], field, self.class_names, buffer, network_input, **outputs._asdict())
        result.get_scene = get_scene
        if self.redact:
            result.is_redacted, result.in_body_box, result.area_finder = True, scope_box, find_visible_area
        return result

    def _add_findings(self, result: Result) -> Result:
        result.findings = find_class_regions(result.logits, result.field, self.classes, result.presence)
        return result

    def map(self, images: Iterable[ImageLike], *, restore: bool = True) -> Generator[Result, None, None]:
        """Yield the results of unrelated `images` in order, using all cores. `restore=False` skips restoration."""
        # An array is copied before the next is read, since they may share memory. Files are decoded in parallel.
        inputs = (_to_buffer(image) if isinstance(image, np.ndarray) else image for image in images)
        return map_in_order(lambda image: self(image, restore=restore, alone=False), inputs, self.runtime.concurrency)

    def stream(
        self,
        source: str | os.PathLike[str] | Iterable[ImageLike | tuple[ImageLike, float]],
        *,
        restore: bool = True,
        every: int = 1,
        persistence_s: float = PERSISTENCE_S,
        rate: float = 25,
        smoothing: bool = True,
    ) -> Generator[Result, None, None]:
        """Yield the results of a video's frames in constant memory, with findings linked into tracks.

        Args:
            source: A video file, or an iterable of frames or of (frame, seconds) pairs. An iterable is not read ahead.
            restore: False skips restoration.
            every: The frame stride.
            persistence_s: The duration after which a track is confirmed.
            rate: The frame rate of frames without times.
            smoothing: False analyses each frame on its own, so that outlines and restoration may flicker.
        """
        if every < 1 or not rate > 0:
            raise UsageError(f"every must be at least 1 and rate above 0, got every={every} and rate={rate}.")
        tracker = Tracker(persistence_s, verifier=self.verifier)
        smoother = Smoother(self.classes) if smoothing else None
        if isinstance(source, str | os.PathLike):
            return self._stream_file(Path(source), tracker, smoother, restore, every)
        frames = (_to_frame(item, index, rate) for index, item in itertools.islice(enumerate(source), 0, None, every))
        items = zip(frames, generate_motion_links(), strict=False)
        results = (self._predict_frame(*item, restore, alone=True, adds_findings=not smoothing) for item in items)
        return _link_results(self._redact_results(results, lookahead_s=0, keyframe_interval=1), tracker, smoother)

    def stream_frames(
        self,
        frames: Iterable[Frame],
        tracker: Tracker,
        *,
        restore: bool,
        every: int,
        smoother: Smoother | None = None,
        first_frame: int = 0,
        renders_frames: bool = True,
    ) -> Generator[Result, None, None]:
        """Run `stream` on a clip that is already open. Decoding overlaps with inference on all cores.

        With `renders_frames=False`, redaction finds a frame's visible area only when one of its images is accessed.
        Frames before `first_frame` only warm up redaction and motion: `smoother` and `tracker` do not receive them.
        """
        keyframe_interval = (video_redaction.KEYFRAME_INTERVAL if every == 1 else 1) if renders_frames else None

        def process_frame(item: tuple[Frame, MotionLink]) -> Result:
            result = self._predict_frame(*item, restore, alone=False, adds_findings=smoother is None)
            if keyframe_interval and video_redaction.is_keyframe(result, keyframe_interval):
                _ = result.visible_area  # cached here, in the parallel stage
            return result

        items = zip(itertools.islice(frames, 0, None, every), generate_motion_links(), strict=False)
        with closing(map_in_order(process_frame, items, self.runtime.concurrency)) as results:
            redacted = self._redact_results(results, video_redaction.BLANK_BEFORE_S, keyframe_interval)
            yield from _link_results((each for each in redacted if (each.frame or 0) >= first_frame), tracker, smoother)

    def _redact_results(
        self, results: Iterable[Result], lookahead_s: float, keyframe_interval: int | None
    ) -> Iterable[Result]:
        """Run redaction's in-order stages. Without a `keyframe_interval`, visible areas are not stabilised."""
        if not self.redact:
            return results
        results = video_redaction.blank_transitions(results, lookahead_s)
        return video_redaction.stabilise_areas(results, keyframe_interval) if keyframe_interval else results

    def _stream_file(
        self, path: Path, tracker: Tracker, smoother: Smoother | None, restore: bool, every: int
    ) -> Generator[Result, None, None]:
        with open_clip(path) as clip:
            yield from self.stream_frames(clip, tracker, restore=restore, every=every, smoother=smoother)
            if clip.decode_error:
                warnings.warn(f"{path}: {clip.decode_error}", stacklevel=2)

    def _predict_frame(self, frame: Frame, link: MotionLink, restore: bool, alone: bool, adds_findings: bool) -> Result:
        with link:
            result = self._run_network(frame.buffer, restore, alone, link)
        result.frame, result.time_s, result.motion = frame.index, frame.time_s, link.wait_for_motion()
        return self._add_findings(result) if adds_findings else result


def _link_results(
    results: Iterable[Result], tracker: Tracker, smoother: Smoother | None
) -> Generator[Result, None, None]:
    for result in results:
        if smoother:
            smoother.update(result)
        result.findings = tracker.update(result)
        yield result


def _to_frame(item: ImageLike | tuple[ImageLike, float], index: int, frame_rate: float) -> Frame:
    image, time_s = item if isinstance(item, tuple) else (item, index / frame_rate)
    return Frame(_to_buffer(image), index, float(time_s))


def _to_buffer(image: ImageLike) -> ImageBuffer:
    if isinstance(image, ImageBuffer):
        return image
    if isinstance(image, str | os.PathLike):
        return RgbBuffer(read_still(Path(image)))
    if isinstance(image, Image.Image):
        _check_image_size(*image.size)
        return RgbBuffer(to_rgb(image))
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3):
        actual = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UsageError(f"image must be a path, a PIL image or an RGB uint8 array of shape (H, W, 3), got {actual}.")
    _check_image_size(image.shape[1], image.shape[0])
    return RgbBuffer(image.copy())  # results are computed lazily, and capture loops reuse their buffer


def _check_image_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UsageError(f"image must have from 1 pixel to {MAX_PIXELS // 10**6} megapixels, got {width}x{height}.")
