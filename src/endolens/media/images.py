"""Reading and writing still images."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.TiffImagePlugin import TiffImageFile

from endolens.core.arrays import Mask, Pixels
from endolens.core.errors import FileError
from endolens.core.files import write_bytes
from endolens.media.directories import UNSUPPORTED_IMAGE_SUFFIXES
from endolens.media.stills.bit_depth import infer_white_level, scale_to_eight_bits, to_eight_bits
from endolens.media.stills.high_bit_depth import read_high_bit_depth_image
from endolens.media.stills.png import encode_png

MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_SIGNATURES = {b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"mif1")}
_JPEG_END = b"\xff\xd9"
_TIFF_THUMBNAIL_OR_MASK = 0b101
_MP_ENTRY_TAG = 0xB002
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
"""The exceptions that Pillow's decoders raise on a damaged file."""


class NotAnImageError(FileError):
    """The file has the signature of no supported image format."""


def read_image(path: str | os.PathLike[str]) -> Pixels:
    """Return the image at `path` as (H, W, 3) uint8 RGB, with its EXIF orientation applied.

    Raises:
        FileError: The file cannot be decoded, or has several pages or frames.
    """
    with open_image(Path(path)) as image:
        seek_only_frame(image, Path(path))
        if data := _read_plain_jpeg(image):  # Pillow gives the same pixels, but copies them twice
            return np.asarray(imagecodecs.jpeg8_decode(data, outcolorspace="RGB"))
        return decode_frame(image, Path(path))


def _read_plain_jpeg(image: Image.Image) -> bytes | None:
    """Return the file of `image` if it is an upright color JPEG that is not truncated, which libjpeg would accept."""
    if not (isinstance(image, JpegImageFile) and image.format == "JPEG" and image.mode == "RGB" and image.fp):
        return None
    image.fp.seek(0)
    data = image.fp.read()
    return data if data.endswith(_JPEG_END) and image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else None


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yield the undecoded Pillow image at `path`. A decoding error inside the block is raised as a FileError."""
    try:
        with path.open("rb") as file:
            image = _identify_image(file, path)
            if 0 in image.size:
                raise FileError(path, "the image has no pixels")
            check_image_size(path, *image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise FileError(path, f"over the limit of {MAX_PIXELS // 10**6} megapixels; reduce it first") from error
    except DECODING_ERRORS as error:
        raise FileError(path, getattr(error, "strerror", None) or f"the image is damaged ({error})") from error


def _identify_image(file: BinaryIO, path: Path) -> Image.Image:
    if not (signature := file.read(12)):
        raise FileError(path, "the file is empty")
    # Camera raw files are TIFF containers, of which Pillow would read only the thumbnail.
    if (suffix := path.suffix.lower()) in UNSUPPORTED_IMAGE_SUFFIXES:
        raise FileError(path, f"the {suffix} format is not supported; convert it to PNG or TIFF")
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS)
    if signature.startswith(_TIFF_SIGNATURES):
        return _read_mistagged_tiff(path)
    if signature[4:] in _HEIF_SIGNATURES:
        from pillow_heif import HeifImageFile

        file.seek(0)
        return HeifImageFile(file)
    raise NotAnImageError(path, "not an image, or its header is damaged")


def list_frame_indices(image: Image.Image) -> list[int]:
    """Return the indices of the pages or frames of `image`, without thumbnails, masks and gain maps. Seeks `image`."""
    if not getattr(image, "is_animated", False):
        return [0]
    if isinstance(image, TiffImageFile):
        return _list_tiff_pages(image) or [0]
    if isinstance(image, MpoImageFile):
        return _list_mpo_images(image)
    # An APNG's default image is for viewers that cannot animate.
    return list(range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1)))


def _list_tiff_pages(image: TiffImageFile) -> list[int]:
    indices: list[int] = []
    for index in count():
        try:
            image.seek(index)
        except EOFError:
            break
        except DECODING_ERRORS:  # listed, so that reading it reports the damage
            return [*indices, index]
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
            indices.append(index)
    return indices


def _list_mpo_images(image: MpoImageFile) -> list[int]:
    """Cameras append previews, depth maps and gain maps to ordinary JPEG files, and editors leave stale entries."""
    assert image.mpinfo is not None
    indices, primary = [0], (image.size, image.mode)
    for index, entry in enumerate(image.mpinfo[_MP_ENTRY_TAG][1:], 1):
        if (image_type := entry["Attribute"]["MPType"]).startswith("Multi-Frame"):
            indices.append(index)
        elif "Thumbnail" not in image_type:
            with suppress(*DECODING_ERRORS):
                image.seek(index)
                indices += [index] * ((image.size, image.mode) == primary)
    return indices


def seek_only_frame(image: Image.Image, path: Path) -> None:
    """Seek `image`, opened from `path`, to its single frame. Raises FileError if it has several."""
    index, *other_indices = list_frame_indices(image)
    if other_indices:
        raise FileError(path, f"it has several pages or frames ({len(other_indices) + 1}); save each as its own file")
    image.seek(index)


def check_image_size(path: Path, width: int, height: int) -> None:
    """Raise a FileError for `path` if `width * height` exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise FileError(
            path, f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels; reduce it first"
        )


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Load `image` and return it rotated or mirrored by its EXIF orientation."""
    image.load()  # loading a TIFF applies its orientation
    return ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image


def decode_frame(image: Image.Image, path: Path, white_level: int | None = None) -> Pixels:
    """Return the current frame of `image`, opened from `path`, as (H, W, 3) uint8 RGB.

    `white_level` is the sample value that maps to 255 in an image of more than 8 bits. None infers it.
    """
    if deep_image := read_high_bit_depth_image(image, path):
        white_level = white_level or infer_white_level([deep_image.color], deep_image.min_bit_depth)
        pixels = scale_to_eight_bits(deep_image.samples, white_level)
        if pixels.shape[2:] == (4,):  # alpha may fill all 16 bits where the colors do not
            pixels[..., 3] = to_eight_bits(deep_image.samples[..., 3])
        image = Image.fromarray(pixels)
        image.getexif()[ExifTags.Base.Orientation] = deep_image.orientation
    return to_rgb(image)


def to_rgb(image: Image.Image) -> Pixels:
    """Return a Pillow image of any mode as (H, W, 3) uint8 RGB, with its EXIF orientation applied."""
    image = apply_exif_orientation(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:  # black is the usual surround of the scope area
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _read_mistagged_tiff(path: Path) -> Image.Image:
    """Read a three-sample TIFF tagged as gray (ClinicDB), which Pillow rejects and OpenCV decodes without color."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            if sum(not (other.aspage().is_reduced or other.aspage().is_mask) for other in tiff.pages) > 1:
                raise FileError(path, "a TIFF with this sample layout can have only one page; save each as a file")
            check_image_size(path, page.imagewidth, page.imagelength)
            samples = page.asarray()
        return Image.fromarray(to_eight_bits(np.moveaxis(samples, 0, -1) if page.axes[0] == "S" else samples))
    except FileError:
        raise
    except Exception as error:  # tifffile propagates any exception of its parser or of a codec
        raise FileError(path, f"the TIFF cannot be read ({error}); save it as PNG") from error


def encode_image(pixels: Pixels | Mask, suffix: str, quality: int = 92) -> bytes:
    """Return the encoded bytes of an image.

    Args:
        pixels: (H, W, 3) uint8 RGB, (H, W) uint8 gray, or an (H, W) bool mask, which is stored as 0 and 255.
        suffix: The file format, such as ".png".
        quality: The JPEG quality, from 0 to 100.
    """
    samples: NDArray[Any] = pixels.view(np.uint8) * np.uint8(255) if pixels.dtype == bool else pixels
    if suffix == ".png":
        return encode_png(samples)
    if suffix in (".jpg", ".jpeg"):  # OpenCV would need a copy in BGR
        contiguous = samples.ravel().reshape(samples.shape)  # also resets the stride of an axis of length 1
        return bytes(imagecodecs.jpeg8_encode(contiguous, quality, optimize=False))
    return cv2.imencode(suffix, cv2.cvtColor(samples, cv2.COLOR_RGB2BGR) if samples.ndim == 3 else samples)[1].tobytes()


def write_image(path: Path, pixels: Pixels | Mask) -> None:
    """Write `pixels` (see `encode_image`) atomically to `path`, in the format of its suffix."""
    write_bytes(path, encode_image(pixels, path.suffix))
