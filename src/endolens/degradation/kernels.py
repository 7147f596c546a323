"""The costliest tensor operations. On a CPU they run in OpenCV, which takes a fraction of torch's time."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def resize_bilinear(images: Tensor, size: Sequence[int]) -> Tensor:
    """Return (B, C, h, w) float32 `images` enlarged to `size`, a height and a width."""
    if not images.is_cpu:
        return F.interpolate(images, size=tuple(size), mode="bilinear")
    resized = images.new_empty(*images.shape[:2], *size)
    for plane, output in zip(images.flatten(0, 1).numpy(), resized.flatten(0, 1).numpy(), strict=True):
        cv2.resize(plane, output.shape[::-1], output)
    return resized


def convolve_images(images: Tensor, kernels: Tensor) -> Tensor:
    """Return (B, C, H, W) float32 `images`, each convolved with its (B, 1, K, K) kernel by FFT. K is odd."""
    (height, width), half = images.shape[-2:], kernels.shape[-1] // 2
    # The transform is several times faster at sizes with small prime factors.
    shape = [2 * cv2.getOptimalDFTSize((length + 1) // 2 + half) for length in (height, width)]
    left, right, top, bottom = padding = half, shape[1] - width - half, half, shape[0] - height - half
    is_reflected = max(padding) < min(height, width)
    valid = slice(2 * half, 2 * half + height), slice(2 * half, 2 * half + width)
    if not images.is_cpu:
        spectrum = torch.fft.rfft2(F.pad(images, padding, mode="reflect" if is_reflected else "replicate"))
        return torch.fft.irfft2(spectrum.mul_(torch.fft.rfft2(kernels, s=shape)), s=shape)[..., *valid]
    border = cv2.BORDER_REFLECT_101 if is_reflected else cv2.BORDER_REPLICATE
    convolved, buffer = images.new_empty(images.shape), np.empty(shape, np.float32)
    for planes, (kernel,), outputs in zip(images.numpy(), kernels.numpy(), convolved.numpy(), strict=True):
        transfer = np.zeros(shape, np.float32)
        transfer[: len(kernel), : len(kernel)] = kernel / buffer.size
        cv2.dft(transfer, transfer)
        for plane, output in zip(planes, outputs, strict=True):
            cv2.dft(cv2.copyMakeBorder(plane, top, bottom, left, right, border, buffer), buffer)
            cv2.idft(cv2.mulSpectrums(buffer, transfer, 0, buffer), buffer, cv2.DFT_REAL_OUTPUT)
            output[:] = buffer[valid]
    return convolved
