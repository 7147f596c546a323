"""Recorder screens drawn around a tissue image, with the ground truth of the scope area and of the text."""

from typing import NamedTuple

import cv2
import numpy as np

SHAPES = ("circle", "clipped-circle", "octagon", "rounded", "rectangle")
SOLID_COLORS = {
    "black": (0, 0, 0),
    "charcoal": (28, 28, 28),
    "white": (255, 255, 255),
    "light-grey": (205, 205, 205),
    "navy": (10, 20, 80),
    "beige": (225, 210, 180),
}
SURROUNDS = (*SOLID_COLORS, "noisy-grey", "gradient")
EXTRAS = ("none", "panel", "thumbnails", "touching-inset", "overlapping-inset", "window")


class Layout(NamedTuple):
    pixels: np.ndarray
    scope_mask: np.ndarray
    """The visible pixels of the scope area."""
    private_mask: np.ndarray
    """The pixels of text and insets."""


def draw_shape(shape, width, height, random):
    x, y = np.meshgrid(np.abs(np.arange(width) - (width - 1) / 2), np.abs(np.arange(height) - (height - 1) / 2))
    if shape == "circle":
        return np.hypot(x / width, y / height) < 0.5
    if shape == "clipped-circle":
        return np.hypot(x, y) < random.uniform(0.5, 0.55) * width
    corner = random.uniform(0.1, 0.25) * height
    x, y = np.maximum(x - width / 2 + corner, 0), np.maximum(y - height / 2 + corner, 0)
    return {"octagon": x + y < corner, "rounded": np.hypot(x, y) < corner, "rectangle": x >= 0}[shape]


def draw_surround(surround, width, height, random):
    if surround == "noisy-grey":
        noise = random.normal(0, random.uniform(3, 12), (height, width, random.choice([1, 3])))
        return (np.full(3, random.uniform(60, 180)) + noise).clip(0, 255).astype(np.uint8)
    if surround == "gradient":
        start, end = np.array([[(0, 0, 0), (20, 50, 140)], [(240, 240, 240), (110, 120, 140)]][random.integers(2)])
        horizontal_weight = random.choice([0, 0.5, 1])
        ramp = (
            horizontal_weight * np.linspace(0, 1, width) + (1 - horizontal_weight) * np.linspace(0, 1, height)[:, None]
        )
        return (start + ramp[..., None] * (end - start)).round().astype(np.uint8)
    return np.full((height, width, 3), SOLID_COLORS[surround], np.uint8)


def draw_layout(
    tissue, inset, *, shape="octagon", surround="black", extra="none", size=(960, 540), text_position="left", seed=0
):
    """`inset` is the image for thumbnails and picture-in-picture, and `text_position` is "left" or "right"."""
    random, (width, height) = np.random.default_rng(seed), size
    pixels = draw_surround(surround, width, height, random)
    scope_height = round(height * random.choice([1, 0.95, 0.8]))
    scope_width = min(round(scope_height * (1 if shape == "circle" else 1.17)), round(0.72 * width))
    x0, y0 = width - scope_width - round(width * random.choice([0, 0.03])), (height - scope_height) // 2
    window = np.s_[y0 : y0 + scope_height, x0 : x0 + scope_width]
    if extra == "window":
        pixels[window] = 0
    if extra == "panel":
        pixels[:, :x0] = [(0, 70, 110), (128, 128, 128), (235, 235, 225)][random.integers(3)]
    scope_mask, private_mask = np.zeros((2, height, width), bool)
    scope_mask[window] = draw_shape(shape, scope_width, scope_height, random)
    resized = cv2.resize(tissue, (scope_width, scope_height))
    np.copyto(pixels[window], resized, where=scope_mask[window][..., None])

    inset_width, inset_height = round(0.2 * width), round(0.24 * height)
    corners = {
        "thumbnails": [(x0 - inset_width - width // 80, round(top * height)) for top in (0.48, 0.74)],
        "touching-inset": [(x0 - inset_width, round(random.uniform(0.45, 0.75) * height))],
        "overlapping-inset": [(x0 - inset_width // 3, height - inset_height - height // 20)],
    }
    for x, y in corners.get(extra, []):
        box = np.s_[y : y + inset_height, x : x + inset_width]
        pixels[box], scope_mask[box], private_mask[box] = cv2.resize(inset, (inset_width, inset_height)), False, True

    text, scale = np.zeros((height, width), np.uint8), random.uniform(0.7, 1.3) * height / 900
    thickness = max(1, round(scale * random.uniform(1.5, 3)))
    for index, line in enumerate(["DOE, JANE MARIE", "Born 01/02/1960", "ID 0123456789", "Dr EXAMPLE, ROOM 4"]):
        cv2.putText(text, line, (width // 60, round((index + 1.5) * 36 * scale)), 0, scale, 255, thickness)
    for origin in ((x0 + 2, y0 + round(24 * scale)), (x0 + scope_width - round(90 * scale), y0 + scope_height - 4)):
        cv2.putText(text, "ID 123", origin, 0, 0.8 * scale, 255, thickness)
    clearance = cv2.dilate(scope_mask.view(np.uint8), np.ones((2 * (height // 200) + 1,) * 2, np.uint8))
    text_mask = (text > 127) & (clearance == 0)
    pixels[text_mask] = np.where(pixels[text_mask].mean(axis=1, keepdims=True) > 140, 0, 255)
    layout = Layout(pixels, scope_mask, private_mask | text_mask)
    return layout if text_position == "left" else Layout(*(np.ascontiguousarray(array[:, ::-1]) for array in layout))
