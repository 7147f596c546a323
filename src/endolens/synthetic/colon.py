"""A segment of colon, as maps of its unrolled wall: a row per angle and a column per axial position.

Lengths are in units of the colon's radius, about 25 mm.
"""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import FloatMap

ROW_COUNT, COLUMN_COUNT, LENGTH = 768, 896, 9.0
TEXTURE_SCALE = 2
"""The texture's resolution over the geometry's."""
ANGLES = np.linspace(0, 2 * np.pi, ROW_COUNT, endpoint=False, dtype=np.float32)[:, None]
AXIAL_POSITIONS = np.linspace(0, LENGTH, COLUMN_COUNT, endpoint=False, dtype=np.float32)[None]
POLYP_ANGLE, POLYP_POSITION, POLYP_RADIUS = 0.9, 1.75, 0.235
FOLD_POSITIONS = (0.55, 2.75, 3.3, 3.9, 4.6, 5.4, 6.4, 7.5)
MUCOSA_COLOR, POLYP_COLOR = np.array([0.93, 0.61, 0.50], np.float32), np.array([0.95, 0.54, 0.45], np.float32)
BLOOD_ABSORPTION = np.array([0.22, 0.62, 0.50], np.float32)
"""How much red, green and blue a vessel absorbs."""


class Colon(NamedTuple):
    """Maps of the wall, each (ROW_COUNT, COLUMN_COUNT), or TEXTURE_SCALE times that for the last two."""

    radius: FloatMap
    """From the axis to the wall."""
    normal: FloatMap
    """Three planes: the outward normal (radial, tangential, axial)."""
    polyp: FloatMap
    """From 0 on the wall to 1 on the polyp."""
    texture: FloatMap
    """Four planes: the color of the mucosa, and the pits of a polyp's surface. Indexed by `compute_texture_column`."""
    ripples: FloatMap
    """Two planes: the tilt of the wet film, which breaks up highlights. Also indexed by `compute_texture_column`."""


def compute_texture_column(column: FloatMap, radius: FloatMap) -> FloatMap:
    """Return the texture column for a geometry `column`. It depends on `radius`, so a fold's face is not stretched."""
    return TEXTURE_SCALE * (column + (1 - radius) * (0.8 * COLUMN_COUNT / LENGTH))


def build_colon(random: np.random.Generator) -> Colon:
    """Return a colon with haustral folds, vessels and one polyp, sampled from `random`."""
    wall = _build_wall(random)
    polyp = cv2.GaussianBlur(_build_polyp(random, wall), (0, 0), 0.8)
    radius = wall - polyp
    tangential_slope, axial_slope = np.gradient(radius, 2 * np.pi / ROW_COUNT, LENGTH / COLUMN_COUNT)
    normal = np.dstack([np.ones_like(radius), -tangential_slope / radius, -axial_slope])
    normal /= np.linalg.norm(normal, axis=2, keepdims=True)
    noise = partial(generate_noise, random, scale=TEXTURE_SCALE)
    ripples = np.dstack([0.06 * noise(5) + 0.1 * noise(26) for _ in range(2)])
    return Colon(radius, normal, np.minimum(polyp / 0.025, 1), _build_texture(random), ripples)


def generate_noise(random: np.random.Generator, feature_size: float, scale: int = 1) -> FloatMap:
    """Return smooth noise of about unit variance, `scale` times (ROW_COUNT, COLUMN_COUNT), periodic in its rows.

    Its features are `feature_size` cells wide.
    """
    rows, columns = ROW_COUNT * scale, COLUMN_COUNT * scale
    coarse = random.standard_normal((round(rows / feature_size), round(columns / feature_size)), np.float32)
    transform = np.array([[coarse.shape[1] / columns, 0, 0], [0, coarse.shape[0] / rows, 0]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(coarse, transform, (columns, rows), flags=flags, borderMode=cv2.BORDER_WRAP))


def _build_wall(random: np.random.Generator) -> FloatMap:
    """Return the radius of a bent tube. Each haustral fold is three crescents, which makes the lumen triangular."""
    wall = 1 + 0.3 * np.cos(ANGLES - 3.9) + 0.02 * generate_noise(random, 90) + 0.0025 * generate_noise(random, 24)
    warped = AXIAL_POSITIONS + 0.025 * generate_noise(random, 64)
    for position in FOLD_POSITIONS:
        for crescent in range(3):
            angle = (ANGLES - 2.1 * crescent - 0.12 * position + random.normal(0, 0.2) + np.pi) % (2 * np.pi) - np.pi
            height = random.uniform(0.16, 0.27) * np.exp(-((angle / 1.35) ** 2)) * np.cos(angle / 2)
            offset = warped - position - random.normal(0, 0.12) - random.normal(0, 0.15) * np.sin(angle)
            wall = wall * (1 - height / (1 + (offset / 0.075) ** 2))
    bend = np.exp(0.9 * np.tanh(np.maximum(AXIAL_POSITIONS - 2.5, 0) / 3) * np.cos(ANGLES - 2.6))
    return np.asarray(wall * bend * (1 - 0.99 * (AXIAL_POSITIONS / LENGTH) ** 4), np.float32)


def _build_polyp(random: np.random.Generator, wall: FloatMap) -> FloatMap:
    """Return the height above `wall` of a slightly lobed sphere whose center is near the wall."""
    row, column = round(POLYP_ANGLE * ROW_COUNT / (2 * np.pi)), round(POLYP_POSITION * COLUMN_COUNT / LENGTH)
    center = wall[row, column] - 0.12 * POLYP_RADIUS
    size = POLYP_RADIUS * (1 + 0.045 * generate_noise(random, 34) + 0.02 * generate_noise(random, 13))
    angle = np.clip(ANGLES - POLYP_ANGLE, -1, 1)
    inside = size**2 - (center * np.sin(angle)) ** 2 - (AXIAL_POSITIONS - POLYP_POSITION) ** 2
    return np.asarray((inside > 0) * (wall - center * np.cos(angle) + np.sqrt(np.abs(inside))), np.float32)


def _build_texture(random: np.random.Generator) -> FloatMap:
    noise = partial(generate_noise, random, scale=TEXTURE_SCALE)
    opacity = np.interp(np.linspace(0, LENGTH, COLUMN_COUNT * TEXTURE_SCALE), (1.9, 2.5), (0.62, 0.3))
    blood = opacity.astype(np.float32) * _draw_vessels(random) + 0.07 * noise(110) + 0.035 * noise(12)
    color = MUCOSA_COLOR * (1 - (blood + 0.02 * noise(3))[..., None] * BLOOD_ABSORPTION)
    color[..., 2] *= 1 + 0.05 * noise(170)  # from yellow (bile) to blue (a nearby organ)
    return np.dstack([color, 0.26 * np.exp(-4 * noise(5) ** 2) + 0.08 * noise(22)])


def _draw_vessels(random: np.random.Generator) -> FloatMap:
    """Return a map of random branching lines that get thinner at each branch."""
    rows, columns = ROW_COUNT * TEXTURE_SCALE, COLUMN_COUNT * TEXTURE_SCALE
    canvas = np.zeros((2 * rows, columns), np.uint8)
    roots = random.uniform((0, rows / 2, 0, 1.2), (columns, 1.5 * rows, 2 * np.pi, 2.7), (230, 4))
    branches = [(np.array([x, y]), heading, width) for x, y, heading, width in roots]
    while branches:
        start, heading, width = branches.pop()
        headings = heading + np.cumsum(random.normal(0, 0.12, 14)) + random.normal(0, 0.45, 14)
        path = start + np.cumsum(np.c_[np.cos(headings), np.sin(headings)] * (2 + 0.7 * width), axis=0)
        points = np.round(16 * np.vstack([start, path])).astype(np.int32)
        cv2.polylines(canvas, [points], False, 85 + 22 * width, max(1, round(0.7 * width)), cv2.LINE_AA, 4)
        if width > 0.7:
            branches.append((path[-1], heading + random.normal(0, 0.4), 0.8 * width))
            branches.append((path[random.integers(14)], heading + random.choice((-0.9, 0.9)), 0.6 * width))
    lines = np.maximum(canvas[:rows], canvas[rows:]).astype(np.float32) / 255
    return np.asarray(cv2.GaussianBlur(lines, (0, 0), 0.7) + cv2.blur(lines, (13, 13)), np.float32)
