"""The synthetic clip: the camera path, the intervals of blur, fog and glare, and the recorder's screen."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Mask, Pixels
from endolens.core.parallel import map_in_order
from endolens.media.resizing import resize_image
from endolens.synthetic.camera import GRID_X, GRID_Y, HEIGHT, WIDTH, Pose, render_view
from endolens.synthetic.colon import build_colon, generate_noise

FRAME_RATE, FRAME_COUNT = 25, 150
DEGRADATION_INTERVALS_S = {"blur": (2.1, 2.7), "fog": (3.5, 4.1), "glare": (4.85, 5.55)}
"""The start and end of each degradation's full strength."""
FADE_S = 0.16
# The scope is withdrawn past the polyp, which enters at the edge of the image, and then turns to inspect it.
_KEYFRAME_POSES = {
    0.0: Pose(2.05, 0.15, -0.15, -0.3),
    1.0: Pose(1.85, 0.12, -0.1, -0.1),
    1.8: Pose(0.95, -0.2, 0.15, 0.0),
    4.0: Pose(0.85, -0.3, 0.25, 0.15),
    6.0: Pose(1.05, -0.4, 0.25, 0.3),
}


class SyntheticFrame(NamedTuple):
    """A rendered frame: (H, W, 3) uint8 RGB `pixels` and their ground truth."""

    pixels: Pixels
    mask: Mask
    """The polyp, (H, W) bool."""
    time_s: float
    degradation: str | None
    """"blur", "fog" or "glare", however faint. None for a clear view."""


def render_synthetic_frames(
    width: int = 768, height: int = 512, indices: Iterable[int] = range(FRAME_COUNT), *, seed: int = 0
) -> Iterator[SyntheticFrame]:
    """Yield the clip's frames at `indices`, which may repeat, resized to `width` by `height`.

    A frame depends only on its index, its size and `seed`.
    """
    random = np.random.default_rng(seed)
    colon = build_colon(random)
    fog_noise = generate_noise(random, 130)[:HEIGHT, :WIDTH, None]
    screen, field, scope_mask = _draw_screen(width, height)
    sensor_noise = random.normal(0, 1.5, (height + 64, width + 64, 3)).round().astype(np.int8)

    def render_frame(index: int) -> SyntheticFrame:
        time_s = index / FRAME_RATE
        view, polyp = render_view(colon, _interpolate_pose(time_s))
        view, degradation = _degrade_image(view, time_s, fog_noise)
        scope_pixels = resize_image(cv2.convertScaleAbs(view, alpha=255), *field.size)
        top, left = np.random.default_rng([seed, index]).integers(64, size=2)
        noise = sensor_noise[top:, left:][: scope_pixels.shape[0], : scope_pixels.shape[1]]
        pixels, mask = screen.copy(), np.zeros((height, width), bool)
        cv2.copyTo(cv2.add(scope_pixels, noise, dtype=cv2.CV_8U), scope_mask, pixels[field.slices])
        mask[field.slices] = (resize_image(polyp, *field.size) > 0.5) & (scope_mask > 0)
        return SyntheticFrame(pixels, mask, time_s, degradation)

    return map_in_order(render_frame, indices)


def _interpolate_pose(time_s: float) -> Pose:
    """Return the moving average of the keyframe poses at `time_s`, plus a sinusoidal jitter."""
    times_s = time_s + np.linspace(-0.35, 0.35, 15)
    components = zip(*_KEYFRAME_POSES.values(), strict=True)
    smoothed = [np.interp(times_s, list(_KEYFRAME_POSES), values).mean() for values in components]
    return Pose(*(smoothed + 0.02 * np.sin(time_s * np.array([2.3, 3.1, 4.3, 1.7]))).tolist())


def _degrade_image(view: FloatMap, time_s: float, fog_noise: FloatMap) -> tuple[FloatMap, str | None]:
    for degradation, (start_s, end_s) in DEGRADATION_INTERVALS_S.items():
        strength = min(1, 1 + (time_s - start_s) / FADE_S, 1 + (end_s - time_s) / FADE_S)
        if strength < 0.01:
            continue
        if degradation == "blur":
            kernel_size = 1 + 2 * round(10 * strength), 1 + 2 * round(3 * strength)
            return np.asarray(cv2.blur(cv2.blur(view, kernel_size), kernel_size)), degradation
        if degradation == "fog":
            opacity = strength * (0.5 + 0.04 * fog_noise)
            return view + opacity * (np.array([0.86, 0.84, 0.84], np.float32) - view), degradation
        flare = np.exp(-((GRID_X + 0.25) ** 2 + (GRID_Y - 0.3) ** 2) / 0.5)[..., None] * (1.15 + 0.04 * fog_noise)
        return view + strength * flare * (1 - view), degradation
    return view, None


def _draw_screen(width: int, height: int) -> tuple[Pixels, Box, Pixels]:
    """Return the dark screen with its text panel, the field of view, and the octagonal mask within it."""
    scale = min(width / 768, height / 512)
    field_width, field_height = round(WIDTH * scale), round(HEIGHT * scale)
    left, top = width - field_width - round(16 * scale), (height - field_height) // 2
    screen = np.full((height, width, 3), 8, np.uint8)
    lines = {2: "SYNTHETIC", 3: "Not a patient", 5: "endolens demo", 6: "Colon, white light"}
    for line, text in lines.items():
        origin, size = (round(16 * scale), top + round(24 * line * scale)), scale * (0.8 if text.isupper() else 0.5)
        cv2.putText(screen, text, origin, cv2.FONT_HERSHEY_SIMPLEX, size, (220,) * 3, max(1, round(scale)), cv2.LINE_AA)
    scope_mask = resize_image(np.abs(GRID_X) + np.abs(GRID_Y), field_width, field_height) < 1.58
    return screen, Box(left, top, left + field_width, top + field_height), scope_mask.view(np.uint8)
