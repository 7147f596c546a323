"""Recognizing a file from its first bytes, without importing a decoder."""

import re

HEADER_SIZE = 2048
_FIRST_DICOM_ELEMENT = re.compile(
    rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|[\0-\x80]\0\0\0)"  # little endian, with an explicit or an implicit VR
    rb"|\0\x08\0[\0-\x20][A-Z]{2}"
)
_TEXT_IMAGE = re.compile(rb"P[1-7fF]\r?\n|YUV4MPEG|%PDF|%!PS|(<[?!][^>]*>\s*)*<svg")


def find_dicom_offset(header: bytes) -> int | None:
    """Return the offset of the first data element if `header` starts a DICOM file, with or without a preamble."""
    for offset in (128, 0):
        if header.startswith(b"DICM", offset) and b"\0" in header[offset + 4 : offset + 8]:
            return offset + 4
    return 0 if _FIRST_DICOM_ELEMENT.match(header) else None


def is_plain_text(header: bytes) -> bool:
    """Return whether `header` is empty or starts a text file that is not in an image format."""
    if header.startswith((b"\xff\xfe", b"\xfe\xff")):  # UTF-16
        return True
    return not re.search(rb"[\0-\x08\x0e-\x19]", header) and not _TEXT_IMAGE.match(header)
