"""Outline one frame with OpenCV and ONNX Runtime alone. reference.cpp is the same program in C++.

Usage: python reference.py MODEL.onnx FRAME MASK.png [FRAME MASK.png ...]

MODEL.onnx comes from `endolens export MODEL --end-to-end`. Its graph resizes, thresholds and drops the regions of low
confidence, so this program only crops to the field of view. Each crop is printed as `x0 y0 x1 y1`. With several
classes, the mask has one frame's height for each, from top to bottom.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import numpy as np
import onnxruntime

GRID_SIZE = 144
MAX_MARGIN_LEVEL, MARGIN_NOISE = 48, 8


def apply_morphology(plane: np.ndarray, operation: int, kernel_size: int) -> np.ndarray:
    """Apply a cv2.MORPH_* `operation` with a square kernel to a uint8 or bool `plane`."""
    return cv2.morphologyEx(plane.view(np.uint8), operation, np.ones((kernel_size, kernel_size), np.uint8))


def find_margin_cell(level: np.ndarray, is_blank: np.ndarray) -> tuple[int, int] | None:
    """Return (row, column) of the blank border cell at the 80th percentile of `level`, or None if there are few."""
    is_blank[4:-4, 4:-4] = False
    indices = np.flatnonzero(is_blank)
    if len(indices) < sum(level.shape) / 4:
        return None
    indices = indices[np.argsort(level.ravel()[indices], kind="stable")]
    return divmod(int(indices[len(indices) * 4 // 5]), level.shape[1])


def detect_graphics(red: np.ndarray, green_blue_max: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the mask of panels and insets: flat regions that are not red, and green or blue ones near a flat cell."""
    is_panel = apply_morphology((green_blue_max >= red) & (gradient == 0) & (red < 235), cv2.MORPH_OPEN, 3) > 0
    is_saturated = cv2.subtract(green_blue_max, red) > 50
    is_flat = apply_morphology(is_saturated & (gradient < 4), cv2.MORPH_OPEN, 3)
    return is_panel | (is_saturated & (apply_morphology(is_flat, cv2.MORPH_DILATE, 31) > 0))


def find_tissue_cells(foreground: np.ndarray, redness: np.ndarray) -> tuple[int, int, int, int] | None:
    """Return (x, y, width, height) around the large red contours or, if none is red, around the largest."""
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    areas = [cv2.contourArea(contour) for contour in contours]
    if not contours or max(areas) < 0.02 * foreground.size:
        return None
    tissue = []
    for contour, area in zip(contours, areas, strict=True):
        x, y, width, height = cv2.boundingRect(contour)
        if area > 0.3 * max(areas) and redness[y : y + height, x : x + width].mean() > 6:
            tissue.append(contour)
    return cv2.boundingRect(np.concatenate(tissue or [contours[np.argmax(areas)]]))


def find_edge(lines: np.ndarray, start: int, direction: int, cell_size: int, margin_level: int) -> int:
    """Return the index of the outermost foreground line within `cell_size` of `start`, in `direction`."""
    counts = (lines[start::direction][:cell_size] > margin_level).sum(axis=1)
    dark_offsets = np.flatnonzero(counts < counts[0] / 4)
    return start + direction * (int(dark_offsets[0] if len(dark_offsets) else len(counts)) - 1)


def find_field_of_view(frame: np.ndarray) -> tuple[int, int, int, int] | None:
    """Return (x0, y0, x1, y1) of the scope's image in an RGB `frame` with a dark margin, or None if it is blank."""
    cell_size = max(1, round((frame.shape[0] * frame.shape[1]) ** 0.5 / GRID_SIZE))
    red, green, blue = cv2.split(frame[::cell_size, ::cell_size])
    green_blue_max = np.maximum(green, blue)
    level, redness = np.maximum(red, green_blue_max), red.astype(np.int16) - green
    gradient = apply_morphology(level, cv2.MORPH_GRADIENT, 2)
    margin_cell = find_margin_cell(level, (level < MAX_MARGIN_LEVEL) & (gradient < 3) & (np.abs(redness) < 6))
    foreground, margin_level = ~detect_graphics(red, green_blue_max, gradient), -1
    if margin_cell:
        foreground &= level > level[margin_cell] + MARGIN_NOISE
        margin_level = int(red[margin_cell]) + MARGIN_NOISE
    if not (cells := find_tissue_cells(apply_morphology(foreground, cv2.MORPH_OPEN, 7), redness)):
        return None
    x, y, width, height = cells
    x0, y0, x1, y1 = (cell_size * edge for edge in (x, y, x + width - 1, y + height - 1))
    rows, columns = frame[:, x0 : x1 + 1 : cell_size, 0], frame[y0 : y1 + 1 : cell_size, :, 0].T
    return (
        find_edge(columns, x0, -1, cell_size, margin_level),
        find_edge(rows, y0, -1, cell_size, margin_level),
        find_edge(columns, x1, 1, cell_size, margin_level) + 1,
        find_edge(rows, y1, 1, cell_size, margin_level) + 1,
    )


def predict_mask(session: onnxruntime.InferenceSession, frame: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the (C, H, W) bool mask of an (H, W, 3) RGB uint8 `frame`, and its crop. A blank frame's is empty."""
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    box = (0, 0, *frame.shape[1::-1]) if preprocessing["crop"] == "none" else find_field_of_view(frame)
    mask_shape = session.get_outputs()[0].shape
    mask = np.zeros((mask_shape[0] if len(mask_shape) == 3 else 1, *frame.shape[:2]), bool)
    if box:
        x0, y0, x1, y1 = box
        mask[:, y0:y1, x0:x1] = session.run(["mask"], {"image": np.ascontiguousarray(frame[y0:y1, x0:x1])})[0]
    return mask, box or (0, 0, 0, 0)


def main() -> None:
    if len(sys.argv) < 4 or len(sys.argv) % 2:
        sys.exit(__doc__)
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    for frame_path, mask_path in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        if (frame := cv2.imread(frame_path)) is None:
            sys.exit(f"Cannot read {frame_path}")
        mask, box = predict_mask(session, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        if not cv2.imwrite(mask_path, np.vstack(mask) * np.uint8(255)):
            sys.exit(f"Cannot write {mask_path}")
        print(*box)


if __name__ == "__main__":
    main()
