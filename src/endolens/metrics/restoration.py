"""Full-reference image quality: PSNR and SSIM."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from endolens.core.arrays import Mask, Pixels
from endolens.core.errors import UsageError

MAX_PSNR_DB = 100.0
SSIM_WINDOW = 11
_WINDOW = cv2.getGaussianKernel(SSIM_WINDOW, 1.5)
_STRIP_HEIGHT = 64
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def convert_mse_to_psnr(mse: ArrayLike, peak: float = 1.0) -> NDArray[np.float64]:
    """Return the PSNR in dB, at most MAX_PSNR_DB, of each mean squared error between images in 0..`peak`."""
    return -10 * np.log10(np.maximum(np.asarray(mse, np.float64) / peak**2, 10 ** (-MAX_PSNR_DB / 10)))


def psnr(picture: Pixels, clean: Pixels, ignored: Mask | None = None) -> float:
    """Return the PSNR in dB of two (H, W, 3) uint8 images, without the pixels of `ignored`. Equal images give 100."""
    _validate_images(picture, clean)
    if ignored is not None:
        picture, clean = picture[~ignored], clean[~ignored]
    return float(convert_mse_to_psnr(cv2.norm(picture, clean, cv2.NORM_L2SQR) / clean.size, 255))


def ssim(picture: Pixels, clean: Pixels, ignored: Mask | None = None) -> float:
    """Return the structural similarity (Wang et al. 2004) of two (H, W, 3) uint8 images, with an 11×11 Gaussian window.

    Windows that contain a pixel of `ignored` are excluded. If none remains, the result is NaN.
    """
    _validate_images(picture, clean)
    if min(clean.shape[:2]) < SSIM_WINDOW:
        raise UsageError(f"SSIM needs a height and width of at least {SSIM_WINDOW}, got {clean.shape[:2]}")
    # Strips keep the float64 work in the cache, at any image size.
    total, value_count, overlap = 0.0, 0, SSIM_WINDOW - 1
    for strip in (slice(top, top + _STRIP_HEIGHT + overlap) for top in range(0, len(clean) - overlap, _STRIP_HEIGHT)):
        values = _compute_ssim_map(picture[strip], clean[strip])
        if ignored is not None:
            dilated = cv2.dilate(ignored[strip].view(np.uint8), np.ones((SSIM_WINDOW, SSIM_WINDOW), np.uint8))
            values = values[dilated[overlap // 2 : -overlap // 2, overlap // 2 : -overlap // 2] == 0]
        total, value_count = total + float(values.sum()), value_count + values.size
    return total / value_count if value_count else math.nan


def _compute_ssim_map(image: Pixels, clean: Pixels) -> NDArray[np.float64]:
    x, y, margin = image.astype(np.float64), clean.astype(np.float64), SSIM_WINDOW // 2
    mean_x, mean_y, products, squares = (
        cv2.sepFilter2D(values, -1, _WINDOW, _WINDOW)[margin:-margin, margin:-margin]
        for values in (x, y, x * y, x * x + y * y)
    )
    cross, power = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    return (2 * cross + _C1) * (2 * (products - cross) + _C2) / ((power + _C1) * (squares - power + _C2))


def _validate_images(image: Pixels, clean: Pixels) -> None:
    if image.shape != clean.shape or not image.dtype == clean.dtype == np.uint8:
        actual = f"{image.dtype} {image.shape} and {clean.dtype} {clean.shape}"
        raise UsageError(f"both images must be uint8 and of one shape, got {actual}")
