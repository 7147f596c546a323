"""Ray casting for a wide-angle camera on the colon's axis, lit by its own lamps."""

from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import FloatMap
from endolens.synthetic import colon as geometry
from endolens.synthetic.colon import COLUMN_COUNT, LENGTH, ROW_COUNT, Colon

WIDTH, HEIGHT = 552, 480
HALF_FIELD_OF_VIEW = 1.0
"""The angle from the image's center to its left or right edge, in radians."""
ELEVATION_COUNT, MAX_ELEVATION = 512, 2.0
"""Rays are traced at ELEVATION_COUNT angles from the axis, up to MAX_ELEVATION radians."""
GRID_X, GRID_Y = np.meshgrid(*(np.linspace(-size, size, size, dtype=np.float32) / WIDTH for size in (WIDTH, HEIGHT)))
_IMAGE_RADIUS = np.hypot(GRID_X, GRID_Y)
_RAY_SCALE = np.sin(HALF_FIELD_OF_VIEW * _IMAGE_RADIUS) / _IMAGE_RADIUS
_RAYS = np.dstack([GRID_X * _RAY_SCALE, GRID_Y * _RAY_SCALE, np.cos(HALF_FIELD_OF_VIEW * _IMAGE_RADIUS)])
_VIGNETTE = 1 / (1 + 0.6 * _IMAGE_RADIUS**3)


class Pose(NamedTuple):
    """The camera's position on the axis, in colon radii, and its rotation vector, in radians."""

    position: float
    pitch: float
    yaw: float
    roll: float


def render_view(colon: Colon, pose: Pose) -> tuple[FloatMap, FloatMap]:
    """Return (HEIGHT, WIDTH, 3) RGB, where 1 is white, and the (HEIGHT, WIDTH) polyp coverage in 0..1."""
    x, y, forward = cv2.split(cv2.transform(_RAYS, cv2.Rodrigues(np.array(pose[1:], float))[0]))
    outward, angle = cv2.cartToPolar(x, y)
    row = angle * (ROW_COUNT / (2 * np.pi))
    column = _sample_map(
        _intersect_rays(colon, pose.position), row, cv2.phase(forward, outward) * (ELEVATION_COUNT / MAX_ELEVATION)
    )
    radius, polyp, normal = (_sample_map(values, row, column) for values in (colon.radius, colon.polyp, colon.normal))
    texture_coordinates = geometry.TEXTURE_SCALE * row, geometry.compute_texture_column(column, radius)
    *mucosa, pits = cv2.split(_sample_map(colon.texture, *texture_coordinates))
    ripple_tangential, ripple_vertical = cv2.split(_sample_map(colon.ripples, *texture_coordinates))

    normal_radial, normal_tangential, normal_axial = cv2.split(normal)
    cosine = np.abs(normal_radial * outward + normal_axial * forward)
    distance = cv2.magnitude(radius, column * (LENGTH / COLUMN_COUNT) - pose.position)
    inverse_distance = 1 / distance
    # The lamps sit beside the lens, so a protrusion casts a thin shadow on the wall behind it.
    shadow = np.clip(cv2.blur(inverse_distance, (21, 21)) * distance - 1, 0, 0.5)
    shadow += 0.35 * cv2.blur(polyp, (25, 25)) * (1 - polyp)
    light = (0.4 + 0.6 * cosine) * (1 - 1.3 * shadow) / (1.6 + distance * distance)
    light *= _VIGNETTE
    light *= 0.64 / light[::8, ::8].mean()  # automatic exposure
    light = np.tanh(light) * 1.15
    normal_vertical = normal_radial * forward - normal_axial * outward
    tilt = cv2.magnitude(normal_tangential + ripple_tangential, normal_vertical + ripple_vertical)
    specular = np.clip(1.6 - (24 - 15 * polyp) * tilt, 0, 1) * (0.3 + light) + 0.1 * light * cosine**8

    planes = []
    channels = zip(mucosa, geometry.POLYP_COLOR, geometry.BLOOD_ABSORPTION, (0.75, 1.0, 1.1), strict=True)
    for plane, polyp_level, absorption, gamma in channels:
        color = plane + polyp * (polyp_level * (1 - absorption * pits) - plane)
        planes.append(color * light**gamma + specular)  # red travels furthest in tissue, so shadows are red
    return np.asarray(cv2.GaussianBlur(cv2.merge(planes), (3, 3), 0.6), np.float32), polyp


def _intersect_rays(colon: Colon, position: float) -> FloatMap:
    """Return, for each row and each elevation, the column at which the ray hits the wall.

    A column is visible when its elevation is lower than that of every earlier column in its row.
    """
    distances = np.repeat(geometry.AXIAL_POSITIONS - position, ROW_COUNT, axis=0)
    min_elevations = np.minimum.accumulate(cv2.phase(distances, colon.radius), axis=1)
    elevations = np.linspace(0, MAX_ELEVATION, ELEVATION_COUNT, endpoint=False)
    columns = np.arange(COLUMN_COUNT, dtype=float)[::-1].copy()
    return np.array([np.interp(elevations, line[::-1], columns) for line in min_elevations], np.float32)


def _sample_map(values: FloatMap, row: FloatMap, column: FloatMap) -> FloatMap:
    return np.asarray(cv2.remap(values, column, row, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP))
