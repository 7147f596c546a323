"""Augmentation for the scene classifier.

In-body and out-of-body images get the same degradations, masks and overlays, so that none of those predicts the label.
"""

import string
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from endolens.core.arrays import FloatMap
from endolens.media.resizing import resize_image

RgbArray = NDArray[Any]
"""RGB uint8, of shape (height, width, 3). OpenCV's type stubs do not preserve the dtype."""

INPUT_SIZE = 128
_X, _Y = np.meshgrid(*[np.linspace(-1, 1, INPUT_SIZE, dtype=np.float32)] * 2)
_CHARACTERS = list(string.ascii_lowercase * 2 + string.ascii_uppercase + string.digits + " " * 16 + ":/.")
_LUMA = np.array([[0.3, 0.59, 0.11]] * 3)
_NARROW_BAND = np.array([[0.1, 0.85, 0.05], [0.0, 0.4, 0.75], [0.0, 0.3, 0.75]])


def augment_view(view: RgbArray, rng: Generator, *, is_in_body: bool) -> RgbArray:
    """Return a random variant of `view`, of shape (INPUT_SIZE, INPUT_SIZE, 3)."""
    pixels = _crop_randomly(view, rng, is_in_body)
    if rng.random() < (0.08 if is_in_body else 0.03):
        _draw_instruments(pixels, rng)
    if is_in_body and rng.random() < 0.05:
        pixels = _simulate_wall_contact(pixels, rng)
    if not is_in_body and rng.random() < 0.15:
        pixels = _transfer_tissue_color(pixels, rng)
    if rng.random() < 0.8:
        pixels = _degrade_optics(_shift_colors(pixels, rng), rng)
    if rng.random() < (0.35 if is_in_body else 0.55):  # most in-body frames already have a mask
        _draw_mask(pixels, rng)
    if rng.random() < 0.3:
        pixels = _add_recorder_overlays(pixels, rng)
    if rng.random() < 0.2:
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(20, 90))])[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return pixels


def render_document(rng: Generator) -> RgbArray:
    """Render a page or a screen of random text, with table cells."""
    size, font_size = 320, int(rng.integers(9, 44))
    background = rng.choice([rng.uniform(170, 255), rng.uniform(0, 50)]) + rng.normal(0, rng.choice([3, 35]), 3)
    foreground = (20, 20, 30) if background.mean() > 128 else (235, 235, 235)
    image = Image.new("RGB", (size, size), tuple(background.clip(0, 255).astype(int).tolist()))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(font_size)
    for _ in range(rng.integers(5)):
        x, y, width, height = rng.integers(size, size=4).tolist()
        fill = tuple((background + rng.normal(0, 40, 3)).clip(0, 255).astype(int).tolist())
        draw.rectangle((x, y, x + width, y + height // 2), fill, foreground if rng.random() < 0.5 else None)
    left = int(rng.integers(60))
    for top in range(int(rng.integers(60)), size, round(font_size * rng.uniform(1.2, 2.2))):
        draw.text((left, top), _generate_text(rng, int(rng.integers(6, 8 + 600 // font_size))), foreground, font)
    return np.asarray(image)


def _generate_text(rng: Generator, length: int) -> str:
    return "".join(_CHARACTERS[index] for index in rng.integers(len(_CHARACTERS), size=length))


def _crop_randomly(view: RgbArray, rng: Generator, is_in_body: bool) -> RgbArray:
    height, width = view.shape[:2]
    if rng.random() < 0.3:
        pixels = resize_image(view, INPUT_SIZE, INPUT_SIZE)
    else:
        # Of a photograph's candidate crops, the reddest is the hard negative: skin, hands or food.
        crops = []
        scale = rng.uniform(0.35 if is_in_body else 0.25, 1)
        crop_height, crop_width = (np.minimum(1, scale * rng.uniform(0.8, 1.25, 2)) * (height, width)).astype(int)
        for _ in range(1 if is_in_body else rng.choice([1, 6])):
            top, left = rng.integers((height - crop_height + 1, width - crop_width + 1))
            crops.append(view[top : top + crop_height, left : left + crop_width])
        crop = max(crops, key=lambda crop: np.dot(cv2.mean(crop)[:3], (1, -0.7, -0.3)))
        pixels = resize_image(crop, INPUT_SIZE, INPUT_SIZE)
    if rng.random() < 0.3:
        rotation = cv2.getRotationMatrix2D((INPUT_SIZE / 2,) * 2, rng.uniform(-45, 45), 1.15)
        pixels = cv2.warpAffine(pixels, rotation, (INPUT_SIZE,) * 2, borderMode=cv2.BORDER_REPLICATE)
    if rng.random() < 0.5:
        pixels = np.rot90(pixels, int(rng.integers(4)))
    return (pixels[:, ::-1] if rng.random() < 0.5 else pixels).copy()


def _draw_instruments(pixels: RgbArray, rng: Generator) -> None:
    """Draw metal shafts with a specular highlight, from outside the frame to near its centre."""
    for _ in range(rng.integers(1, 3)):
        angle, thickness, level = rng.uniform(0, 2 * np.pi), rng.uniform(8, 30), rng.uniform(10, 130)
        start = (INPUT_SIZE * (0.5 + np.array([np.cos(angle), np.sin(angle)]))).astype(int).tolist()
        end = (INPUT_SIZE * rng.uniform(0.3, 0.7, 2)).astype(int).tolist()
        for fraction, gain in ((1, 1), (0.6, 1.3), (0.15, 1.9)):
            cv2.line(pixels, start, end, (level * gain,) * 3, max(1, round(thickness * fraction)), cv2.LINE_AA)


def _simulate_wall_contact(pixels: RgbArray, rng: Generator) -> RgbArray:
    """Remove all detail, as when the lens touches the mucosa."""
    size = int(rng.integers(1, 6))
    red_out_gains = np.diag(rng.uniform(0.3, 1) ** np.array([0, 1, 1.2]))
    coarse = cv2.transform(
        cv2.resize(pixels[24:-24, 24:-24], (size, size), interpolation=cv2.INTER_AREA), red_out_gains
    )
    return cv2.resize(coarse, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_CUBIC)


def _transfer_tissue_color(pixels: RgbArray, rng: Generator) -> RgbArray:
    """Scale the channels so that the mean color is that of mucosa or skin."""
    target_mean = rng.uniform(130, 210) * rng.uniform(0.5, 0.8) ** np.array([0, 1, rng.uniform(1, 1.7)])
    matrix = _LUMA + rng.uniform(0.1, 0.7) * (np.eye(3) - _LUMA)
    gains = target_mean / (matrix @ cv2.mean(pixels)[:3] + 10)
    return cv2.transform(pixels, gains[:, None] * matrix)


def _shift_colors(pixels: RgbArray, rng: Generator) -> RgbArray:
    mode = rng.choice(["white", "gray", "narrow-band", "dye", "warm", "red-out"], p=[0.5, 0.09, 0.1, 0.1, 0.17, 0.04])
    matrix = _LUMA + rng.uniform(0.5, 1.4) * (np.eye(3) - _LUMA)
    gains = np.exp(rng.normal(0, 0.08, 3))
    if mode == "gray":
        matrix, gains = _LUMA, np.ones(3)
    elif mode == "narrow-band":
        matrix = _NARROW_BAND
    elif mode == "dye":
        matrix = matrix[rng.permutation(3)]
    elif mode == "warm":
        gains *= (1.1, rng.uniform(0.65, 0.95), rng.uniform(0.5, 0.9))
    elif mode == "red-out":
        gains *= (1.2, 0.45, 0.35)
    exposure = np.exp(rng.normal(0, 0.45 if rng.random() < 0.4 else 0.15))
    tone_curve = (255 * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.22))).astype(np.uint8)
    return cv2.LUT(cv2.transform(pixels, exposure * gains[:, None] * matrix), tone_curve)


def _degrade_optics(pixels: RgbArray, rng: Generator) -> RgbArray:
    if rng.random() < 0.3:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.5, 3))
    elif rng.random() < 0.25:
        kernel = np.zeros((11, 11), np.float32)
        x, y = rng.integers(11, size=2).tolist()
        cv2.line(kernel, (x, y), (10 - x, 10 - y), (1,))
        pixels = cv2.filter2D(pixels, -1, kernel / kernel.sum())
    elif rng.random() < 0.2:
        pixels = cv2.addWeighted(pixels, 2, cv2.GaussianBlur(pixels, (0, 0), 1), -1, 0)
    if rng.random() < 0.25:  # vignetting
        pixels = _blend_color(
            pixels, np.zeros(3), rng.uniform(0.4, 0.9) * (1 - _sample_spot(rng, rng.uniform(0.5, 1.5)))
        )
    if rng.random() < 0.25:  # fog or smoke
        density = cv2.resize(rng.random((4, 4), np.float32), (INPUT_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)
        color = rng.uniform(140, 245) + rng.normal(0, 8, 3)
        pixels = _blend_color(pixels, color, rng.uniform(0.1, 0.55) + rng.uniform(0, 0.35) * density)
    if rng.random() < 0.15:  # glare
        pixels = _blend_color(
            pixels, np.full(3, 255), rng.uniform(0.6, 1.5) * _sample_spot(rng, rng.uniform(0.03, 0.5))
        )
    if rng.random() < 0.15:  # sensor noise
        noise = rng.standard_normal(pixels.shape, np.float32) * rng.uniform(1, 10)
        pixels = cv2.add(pixels, noise, dtype=cv2.CV_8U)
    return pixels


def _sample_spot(rng: Generator, squared_radius: float) -> FloatMap:
    x, y = rng.uniform(-0.6, 0.6, 2).tolist()
    return np.exp(-((_X - x) ** 2 + (_Y - y) ** 2) / squared_radius)


def _blend_color(pixels: RgbArray, color: np.ndarray, opacity: FloatMap) -> RgbArray:
    layer = cv2.merge([np.full(opacity.shape, value, np.uint8) for value in color.clip(0, 255).astype(int)])
    opacity = opacity.clip(0, 1)
    return cv2.blendLinear(pixels, layer, 1 - opacity, opacity)


def _draw_mask(pixels: RgbArray, rng: Generator) -> None:
    """Fill the outside of a circle or an octagon, usually with black."""
    if rng.random() < 0.5:
        outside = _X**2 + (_Y * rng.uniform(0.7, 1)) ** 2 > rng.uniform(0.95, 1.6)
    else:
        outside = np.abs(_X) + np.abs(_Y) > rng.uniform(1.4, 1.8)
    pixels[outside] = rng.integers(20) if rng.random() < 0.8 else _sample_surround_color(rng)


def _sample_surround_color(rng: Generator) -> list[int]:
    return (rng.choice([0, 0, 60, 200, 255]) + rng.normal(0, rng.choice([1, 25]), 3)).clip(0, 255).astype(int).tolist()


def _add_recorder_overlays(pixels: RgbArray, rng: Generator) -> RgbArray:
    """Add an inset, text, and the margins that remain when field-of-view detection fails."""
    if rng.random() < 0.4:
        height, width = rng.integers(24, 48, 2)
        pixels[-height:, :width] = (20, 170, 140) if rng.random() < 0.5 else _sample_surround_color(rng)
    if rng.random() < 0.4:
        top, bottom, left, right = rng.integers((16, 16, 64, 24)).tolist()
        pixels = cv2.copyMakeBorder(
            pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=_sample_surround_color(rng)
        )
    color = (235,) * 3 if pixels[0, 0].mean() < 128 else (20,) * 3
    for top in rng.integers(6, INPUT_SIZE, rng.integers(6)).tolist():
        text = _generate_text(rng, int(rng.integers(3, 12)))
        cv2.putText(pixels, text, (2, top), cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.15, 0.3), color, 1, cv2.LINE_AA)
    return resize_image(pixels, INPUT_SIZE, INPUT_SIZE)
