"""The predictor's result for one image."""

import dataclasses
from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Mask, Pixels
from endolens.media.buffers import ImageBuffer
from endolens.media.images import encode_image
from endolens.media.layout.scope_area import ScopeArea
from endolens.media.motion import Motion
from endolens.media.resizing import fit_size, resize_image
from endolens.results.findings import Finding, upsample_logits
from endolens.results.overlay import draw_findings
from endolens.results.quality import Quality, measure_quality
from endolens.results.redaction import redact_buffer, redact_plane
from endolens.results.scene import Scene

OUT_OF_BODY = "out-of-body"
BACKGROUND_LOGIT = -30
STRIP_PIXELS = 1 << 16


@dataclasses.dataclass(eq=False, repr=False)
class Result:
    """The findings in one image. Arrays at the input's size (H, W) are computed on first access."""

    findings: list[Finding]
    """In descending order of confidence."""
    field: Box
    """The field of view's bounding box. The network's input is this crop."""
    class_names: tuple[str, ...]
    """The model's C classes, in the order of the planes."""
    buffer: ImageBuffer
    network_input: Pixels
    """(S, S, 3) uint8: `field`, resized to the model's input size."""
    logits: FloatMap
    """(C, h, w) float32, covering `field`."""
    restoration_residual: FloatMap | None = None
    """(S, S, 3) float32: what restoration adds to `network_input`, in grey levels."""
    presence: FloatMap | None = None
    """(C, h, w) presence logits, on a coarser grid than `logits`. None from a model without a presence head."""
    frame: int | None = None
    time_s: float | None = None
    is_redacted: bool = False
    """Whether `image`, `overlay` and `restored` are black outside `visible_area`. Other arrays never are."""
    in_body_box: Box | None = None
    """In a redacted result, the box that was classified as in-body. Without one, no area is visible."""
    area_finder: Callable[[ImageBuffer, Box], ScopeArea | None] | None = None
    """Computes `visible_area` from `buffer` and `in_body_box`."""
    is_blanked: bool = False
    """Whether redaction treated the frame as out-of-body."""
    get_scene: Callable[[], Scene] | None = None
    """Computes `scene`, and caches it."""
    motion: Motion | None = None
    """The motion from the previous analysed frame. None for a still, and if either frame has no scope image."""

    def __repr__(self) -> str:
        return f"Result(findings={self.findings}, field={self.field}, frame={self.frame}, time_s={self.time_s})"

    @classmethod
    def make_empty(
        cls, buffer: ImageBuffer, class_names: tuple[str, ...], input_size: int, *, restore: bool
    ) -> "Result":
        """Return the result of an image on which the network does not run."""
        image = np.zeros((input_size, input_size, 3), np.uint8)
        logits = np.full((len(class_names), 1, 1), BACKGROUND_LOGIT, np.float32)
        residual = np.zeros(image.shape, np.float32) if restore else None
        return cls([], Box.from_size(buffer.width, buffer.height), class_names, buffer, image, logits, residual)

    def make_blank(self) -> "Result":
        """Return this frame's out-of-body result: black images and no findings."""
        restore = self.restoration_residual is not None
        empty = self.make_empty(self.buffer, self.class_names, len(self.network_input), restore=restore)
        empty.get_scene = self.get_scene
        return dataclasses.replace(empty, frame=self.frame, time_s=self.time_s, is_redacted=True, is_blanked=True)

    @property
    def scene(self) -> Scene | None:
        """The scene classifier's result, computed on first access. None for a frame that has no field of view."""
        return self.get_scene() if self.get_scene else None

    @cached_property
    def visible_area(self) -> ScopeArea | None:
        """The area that a redacted result's images show."""
        return self.area_finder(self.buffer, self.in_body_box) if self.area_finder and self.in_body_box else None

    def redact_crop(self, pixels: Pixels, box: Box) -> Pixels:
        """Return `pixels`, which show `box` of the frame at any size, redacted as this result's own images are."""
        if self.is_redacted:
            pixels = pixels.copy()
            redact_plane(pixels, box, self.visible_area)
        return pixels

    def _make_visible_buffer(self) -> ImageBuffer:
        return redact_buffer(self.buffer, self.visible_area) if self.is_redacted else self.buffer

    @cached_property
    def image(self) -> Pixels:
        """(H, W, 3) uint8: the input."""
        return self._make_visible_buffer().rgb

    @property
    def alarms(self) -> list[Finding]:
        """In a video, the findings of confirmed tracks. For a still, all findings."""
        return [finding for finding in self.findings if self.frame is None or finding.track is not None]

    @cached_property
    def mask(self) -> Mask:
        """(H, W) bool: the pixels of all findings. (C, H, W) with several classes."""
        mask = np.zeros((len(self.class_names), self.buffer.height, self.buffer.width), bool)
        for finding in self.findings:
            mask[finding.class_index][finding.box.slices] |= finding.region
        return mask[0] if len(mask) == 1 else mask

    @cached_property
    def class_map(self) -> Pixels:
        """(H, W) uint8: 0 for background, and otherwise `class_index + 1` of the smallest finding at that pixel."""
        class_map = np.zeros((self.buffer.height, self.buffer.width), np.uint8)
        for finding in sorted(self.findings, key=lambda finding: -finding.area):
            class_map[finding.box.slices][finding.region] = finding.class_index + 1
        return class_map

    @cached_property
    def probability(self) -> FloatMap:
        """(H, W) float32, or (C, H, W) with several classes: the sigmoid of `logits`, and 0 outside `field`."""
        probability = np.zeros((len(self.logits), self.buffer.height, self.buffer.width), np.float32)
        for logits, plane in zip(self.logits, probability, strict=True):
            upsampled, output = upsample_logits(logits, self.field), plane[self.field.slices]
            step = max(STRIP_PIXELS // output.shape[1], 1)
            for top in range(0, len(output), step):  # in place, by strips that stay in the CPU cache
                odds = upsampled[top : top + step]
                cv2.exp(odds, odds)  # a fifth of the time of NumPy's exp or tanh
                np.subtract(1, np.divide(1, np.add(odds, 1, out=odds), out=odds), out=output[top : top + step])
        return probability[0] if len(probability) == 1 else probability

    @cached_property
    def restored_buffer(self) -> ImageBuffer | None:
        """`restored` in the input's pixel format."""
        if self.restoration_residual is None:
            return None
        restored = self.buffer.add_residual(self.field, self.restoration_residual)
        return redact_buffer(restored, self.visible_area, in_place=True) if self.is_redacted else restored

    @property
    def restored(self) -> Pixels | None:
        """(H, W, 3) uint8. None if the model does not restore, or with `restore=False`."""
        return self.restored_buffer.rgb if self.restored_buffer else None

    @cached_property
    def overlay_buffer(self) -> ImageBuffer:
        """`overlay` in the input's pixel format."""
        legend_box = None
        if len(self.class_names) > 1:
            legend_box = self.visible_area.box if self.visible_area else self.field
        return draw_findings(
            self._make_visible_buffer(), self.alarms, self.field, legend_box, in_place=self.is_redacted
        )

    @property
    def overlay(self) -> Pixels:
        """(H, W, 3) uint8: `image` with the outlines of `alarms`, and their legend if the model has several classes."""
        return self.overlay_buffer.rgb

    @cached_property
    def quality(self) -> Quality:
        """The blur, fog, glare and darkness of the field of view."""
        return measure_quality(self.network_input)

    @property
    def problem(self) -> str | None:
        """Why the result is unreliable: OUT_OF_BODY or `quality.problem`. None otherwise."""
        return OUT_OF_BODY if self.is_blanked else self.quality.problem

    def _repr_png_(self) -> bytes:
        """Return the overlay beside the restored frame, for notebooks."""
        size = fit_size(self.buffer.width, self.buffer.height, 480)
        images = [resize_image(image, *size) for image in (self.overlay, self.restored) if image is not None]
        return encode_image(np.hstack(images), ".png")
