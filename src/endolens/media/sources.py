"""Detecting whether a file is a still or a video, from its suffix or its content, and opening either."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, TypeAlias

from endolens.core.arrays import Pixels
from endolens.core.errors import FileError
from endolens.media.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endolens.media.images import NotAnImageError, list_frame_indices, open_image, read_image
from endolens.media.signatures import HEADER_SIZE, find_dicom_offset, is_plain_text
from endolens.media.stills.sequences import ImageSequenceReader

if TYPE_CHECKING:  # PyAV and pydicom are slow to import, so they are imported on first use
    from endolens.media.dicom.reader import DicomReader
    from endolens.media.video.reader import VideoReader

Clip: TypeAlias = "VideoReader | DicomReader | ImageSequenceReader"
DICOM_SUFFIXES = (".dcm", ".dicom")
_SYSTEM_FILES = ("thumbs.db", "ehthumbs.db", "dicomdir")
_MAX_JPEG_FRAME_BYTES = 8 << 20


class MediaKind(enum.StrEnum):
    """Whether a file holds one frame or several."""

    STILL = "still"
    VIDEO = "video"


class _FileFormat(enum.Enum):
    IMAGE = enum.auto()
    """Also a file that is damaged or cannot be opened, so that reading it reports the cause."""
    IMAGE_SEQUENCE = enum.auto()
    VIDEO = enum.auto()
    DICOM = enum.auto()


def detect_media_kind(path: Path) -> MediaKind | None:
    """Return the kind of the file at `path`, or None if it holds no image, like a sidecar or a DICOM index."""
    file_format = _detect_format(path)
    if file_format is not _FileFormat.DICOM:
        return file_format and (MediaKind.STILL if file_format is _FileFormat.IMAGE else MediaKind.VIDEO)
    try:
        dicom = _open_dicom(path)
    except FileError:
        return MediaKind.STILL  # reading it reports the cause
    return MediaKind.VIDEO if dicom.is_video else MediaKind.STILL if dicom.has_image else None


def is_sidecar(path: Path) -> bool:
    """Return whether `path`, which has no MediaKind, is text or a system file, and not an archive or a PDF."""
    return path.name.lower() in _SYSTEM_FILES or is_plain_text(_read_leading_bytes(path, HEADER_SIZE))


def read_still(path: Path) -> Pixels:
    """Return the single-frame image or DICOM file at `path` as (H, W, 3) uint8 RGB. Raises FileError."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        with suppress(FileError):  # the fast path opens the file once; on failure its format is detected below
            return read_image(path)
    file_format = _detect_format(path)
    if file_format is _FileFormat.DICOM:
        if not (dicom := _open_dicom(path)).is_video:
            return next(iter(dicom)).buffer.rgb
    elif file_format in (_FileFormat.IMAGE, None):
        return read_image(path)
    raise FileError(path, "this is a video, or has several pages or frames; use predictor.stream for it")


@contextmanager
def open_clip(path: Path) -> Iterator[Clip]:
    """Yield an iterable of the Frames in the video, DICOM or multi-frame image file at `path`.

    It has a `frame_rate`, a `pixel_aspect`, an estimated `frame_count` and, after iteration, a `decode_error`,
    which is empty if every frame was decoded.
    """
    from endolens.media.video.reader import VideoReader

    file_format = _detect_format(path)
    if file_format is _FileFormat.IMAGE_SEQUENCE:
        yield ImageSequenceReader(path)
    elif file_format is not _FileFormat.DICOM:
        with VideoReader(path) as video:
            yield video
    elif (dicom := _open_dicom(path)).is_mpeg:
        with dicom.open_mpeg_stream() as stream, VideoReader(path, stream, dicom.frame_rate) as video:
            yield video
    else:
        yield dicom


def _open_dicom(path: Path) -> "DicomReader":
    from endolens.media.dicom.reader import DicomReader

    return DicomReader(path)


def _detect_format(path: Path) -> _FileFormat | None:
    suffix = path.suffix.lower()
    try:
        header = _read_leading_bytes(path, HEADER_SIZE)
    except OSError:
        return _FileFormat.VIDEO if suffix in VIDEO_SUFFIXES else _FileFormat.IMAGE
    if find_dicom_offset(header) is not None:
        return _FileFormat.DICOM
    if suffix in VIDEO_SUFFIXES:
        return _FileFormat.VIDEO
    if suffix in IMAGE_SUFFIXES:
        return (_detect_image_format(path) if header else None) or _FileFormat.IMAGE
    if is_plain_text(header):
        return _FileFormat.DICOM if suffix in DICOM_SUFFIXES else None
    file_format = _detect_image_format(path)
    if file_format is _FileFormat.IMAGE and header.startswith(b"\xff\xd8") and _is_motion_jpeg(path):
        return _FileFormat.VIDEO
    if file_format:
        return file_format
    from endolens.media.video.reader import has_video_stream

    if has_video_stream(path):
        return _FileFormat.VIDEO
    return _FileFormat.DICOM if suffix in DICOM_SUFFIXES else None


def _detect_image_format(path: Path) -> _FileFormat | None:
    try:
        with open_image(path) as image:
            return _FileFormat.IMAGE_SEQUENCE if len(list_frame_indices(image)) > 1 else _FileFormat.IMAGE
    except NotAnImageError:
        return None
    except FileError:
        return _FileFormat.IMAGE


def _is_motion_jpeg(path: Path) -> bool:
    """Return whether two more JPEG images follow the first. A photograph can have one, its gain map."""
    return _read_leading_bytes(path, 2 * _MAX_JPEG_FRAME_BYTES).count(b"\xff\xd9\xff\xd8\xff") >= 2


def _read_leading_bytes(path: Path, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes, or none for a pipe, a socket or a device, whose read could block."""
    if not S_ISREG(path.stat().st_mode):
        return b""
    with path.open("rb") as file:
        return file.read(byte_count)
