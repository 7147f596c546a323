"""Stills, video, DICOM and the field of view. Every image is (H, W, 3) uint8 RGB."""

from endolens.media.field_of_view import find_field
from endolens.media.images import read_image, write_image
from endolens.media.sources import MediaKind, detect_media_kind, open_clip, read_still

__all__ = ["MediaKind", "detect_media_kind", "find_field", "open_clip", "read_image", "read_still", "write_image"]
