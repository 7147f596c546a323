"""The full-precision samples of stills. Pillow keeps only the high byte of 16-bit color, and clips deep gray."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from endolens.core.errors import FileError

_MAX_SAMPLE_VALUE_TAG = 281


class HighBitDepthImage(NamedTuple):
    """The samples of a frame that has more than 8 bits per sample."""

    samples: NDArray[Any]
    """Grey, RGB or RGBA, before `orientation` is applied."""
    orientation: int = 1
    min_bit_depth: int = 8
    """The bit depth that the file declares, where it declares one."""

    @property
    def color(self) -> NDArray[Any]:
        """The samples without alpha."""
        return self.samples[..., :3] if self.samples.ndim == 3 else self.samples


def read_high_bit_depth_image(image: Image.Image, path: Path) -> HighBitDepthImage | None:
    """Return the current frame of `image`, opened from `path` and not yet loaded, or None if Pillow is lossless."""
    is_gray = image.mode.startswith(("I", "F"))
    if not isinstance(image, ImageFile.ImageFile) or not (is_gray or image.mode in ("RGB", "RGBA")):
        return None
    if isinstance(image, TiffImageFile):
        return _read_tiff_page(image, path, is_gray) if np.max(image.tag_v2.get(BITSPERSAMPLE, 1)) > 8 else None
    if is_gray:
        min_bit_depth = 8 if image.mode == "F" or _declares_sixteen_bits(image, path) else 16  # Pillow scales the rest
        return HighBitDepthImage(np.asarray(image), _get_orientation(image), min_bit_depth)
    if not _declares_sixteen_bits(image, path) or getattr(image, "is_animated", False):
        return None
    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise FileError(path, "the image is damaged (its 16-bit samples cannot be decoded)")
    if samples.ndim == 3:
        samples = cv2.cvtColor(samples, cv2.COLOR_BGR2RGB if samples.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    return HighBitDepthImage(samples, _get_orientation(image))


def _declares_sixteen_bits(image: ImageFile.ImageFile, path: Path) -> bool:
    if image.format == "JPEG2000":
        with path.open("rb") as file:
            codestream = file.read(io.DEFAULT_BUFFER_SIZE).partition(b"\xff\x4f\xff\x51")[2]
        return codestream[38:39] == b"\x0f"  # Ssiz, the first component's precision minus 1
    if image.format == "PPM":
        return image.tile[0][0] == "raw" if image.mode == "I" else "65535" in str(image.tile[0][3])
    return image.format == "PNG" and ";16" in str(image.tile)


def _read_tiff_page(image: TiffImageFile, path: Path, is_gray: bool) -> HighBitDepthImage:
    import tifffile

    tags = image.tag_v2
    bit_depth = int(np.max(tags[BITSPERSAMPLE]))
    declared_bit_depth = int(np.max(tags.get(_MAX_SAMPLE_VALUE_TAG, 0))).bit_length() if bit_depth >= 16 else bit_depth
    min_bit_depth = declared_bit_depth if declared_bit_depth < 16 else 8
    if is_gray:
        return HighBitDepthImage(np.asarray(image), 1, min_bit_depth)  # a TIFF applies its orientation as it loads
    try:
        with tifffile.TiffFile(path) as tiff:
            tiff.filehandle.seek(tags.offset or 0)
            page = tifffile.TiffPage(tiff, image.tell())
            samples = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
    except Exception as error:  # tifffile propagates any exception of its parser or of a codec
        raise FileError(path, f"the image is damaged ({error})") from error
    return HighBitDepthImage(samples[..., : len(image.mode)], tags.get(ExifTags.Base.Orientation, 1), min_bit_depth)


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)
