"""Reading DICOM stills and video. Only pixels and timing leave this module, never a patient field."""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.datadict import keyword_for_tag
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import generate_frames, parse_basic_offsets, parse_fragments
from pydicom.filereader import read_dataset
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.tag import Tag

from endolens.core.errors import FileError
from endolens.media.buffers import Frame, RgbBuffer
from endolens.media.dicom.codecs import UnknownCodestreamError, decode_codestream
from endolens.media.dicom.display import DisplayTransform
from endolens.media.images import check_image_size
from endolens.media.signatures import HEADER_SIZE, find_dicom_offset

MAX_INFLATED_BYTES = 1 << 30
_PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_PIXEL_DATA_VRS = (b"OB", b"OW", b"OF", b"OD", b"UN")
_UNDEFINED_LENGTH = b"\xff" * 4

# pydicom's warnings quote malformed values, which can name the patient. The filter is process-wide because
# `catch_warnings` is not thread-safe. This module is imported only when a DICOM file is opened.
warnings.filterwarnings("ignore", module="pydicom")


class DicomReader:
    """The header of the DICOM file at `path`. Unless `is_mpeg`, iteration yields its Frames and sets `decode_error`."""

    def __init__(self, path: Path) -> None:
        self.path, self.decode_error = path, ""
        self._inflated: bytes | None = None
        with _translate_errors(path):
            self._read_header()
            header = self._header
            self.is_mpeg = self._syntax in uid.MPEGTransferSyntaxes
            self.frame_count = max(int(self._get_number("NumberOfFrames")), 1)
            header.add_new("NumberOfFrames", "IS", self.frame_count)  # pydicom refuses a malformed one
            self.is_video = self.is_mpeg or self.frame_count > 1
            declared_rate = self._get_number("CineRate") or self._get_number("RecommendedDisplayFrameRate") or 25
            rate = 1000 / frame_time_ms if (frame_time_ms := self._get_number("FrameTime")) else declared_rate
            self.frame_rate = Fraction(rate).limit_denominator(1001)
            pixel_height, pixel_width = header.get("PixelAspectRatio") or (1, 1)
            self.pixel_aspect = Fraction(int(pixel_width) or 1, int(pixel_height) or 1)
            check_image_size(path, header.get("Columns") or 0, header.get("Rows") or 0)

    def _read_header(self) -> None:
        """pydicom's own reader loses the position of the pixel data in a deflated file, and inflates without limit."""
        with self.path.open("rb") as file:
            if not (leading_bytes := file.read(HEADER_SIZE)):
                raise FileError(self.path, "the file is empty")
            if (offset := find_dicom_offset(leading_bytes)) is None:
                raise FileError(self.path, "not a DICOM file, or its header is damaged")
            file.seek(offset)
            meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
            default_syntax = uid.ExplicitVRLittleEndian if leading_bytes[offset] else uid.ExplicitVRBigEndian
            self._syntax = uid.UID(meta.get("TransferSyntaxUID") or default_syntax)
            offset = file.tell()
            if self._syntax == uid.DeflatedExplicitVRLittleEndian:
                self._inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_INFLATED_BYTES)
                offset = 0
                if len(self._inflated) == MAX_INFLATED_BYTES:
                    raise FileError(self.path, "it inflates past the limit of 1 GiB; save it uncompressed")
        is_little_endian = self._syntax != uid.ExplicitVRBigEndian
        with self._open_data(offset) as data:
            is_implicit = self._syntax == uid.ImplicitVRLittleEndian  # pydicom corrects this from the first element
            self._header = read_dataset(
                data, is_implicit, is_little_endian, stop_when=lambda tag, *_: tag in _PIXEL_DATA_TAGS
            )
            self._header.file_meta = FileMetaDataset(meta)
            self._header.file_meta.TransferSyntaxUID = self._syntax
            element_offset, element = data.tell(), data.read(12)
        vr = element[4:6] if element[4:6] in _PIXEL_DATA_VRS else b""
        element_size = 12 if vr else 8
        self._pixel_data_offset = element_offset + element_size
        self._is_encapsulated = element[element_size - 4 : element_size] == _UNDEFINED_LENGTH
        self._pixel_options = {}
        if len(element) >= element_size:
            keyword = keyword_for_tag(Tag(*struct.unpack_from("<HH" if is_little_endian else ">HH", element)))
            self._pixel_options = {"pixel_keyword": keyword, "pixel_vr": vr.decode() or "OW"}
        sop_class = uid.UID(meta.get("MediaStorageSOPClassUID") or self._header.get("SOPClassUID") or "")
        self.has_image = bool(self._pixel_options) or "Rows" in self._header or "Image" in sop_class.name

    def _open_data(self, offset: int) -> BinaryIO:
        data = self.path.open("rb") if self._inflated is None else io.BytesIO(self._inflated)
        data.seek(offset)
        return data

    def _get_number(self, keyword: str) -> float:
        """Return the field `keyword`, or 0 if it is absent, empty or malformed."""
        with suppress(ValueError, TypeError):
            return max(float(self._header.get(keyword)), 0)
        return 0

    def __iter__(self) -> Iterator[Frame]:
        decoded_count = 0
        try:
            with _translate_errors(self.path):
                intervals_ms = np.ravel(np.asarray(self._header.get("FrameTimeVector") or [], float))
                has_times = len(intervals_ms) == self.frame_count and (intervals_ms[1:] > 0).all()
                times_s = np.cumsum(intervals_ms) / 1000 if has_times else None
                display = DisplayTransform(self._header, self._read_intact_frames)
                for samples, is_ycbcr in self._decode_frames():
                    time_s = decoded_count / self.frame_rate if times_s is None else times_s[decoded_count] - times_s[0]
                    yield Frame(RgbBuffer(display.convert_to_rgb(samples, is_ycbcr)), decoded_count, float(time_s))
                    decoded_count += 1
        except FileError:
            if not decoded_count:
                raise
        if not decoded_count:
            raise FileError(self.path, "the DICOM file holds no image")
        if decoded_count < self.frame_count:
            self.decode_error = f"the video is cut short at frame {decoded_count} of {self.frame_count}"

    def open_mpeg_stream(self) -> io.BufferedReader:
        """Return the encapsulated MPEG stream as a seekable binary file."""
        with _translate_errors(self.path):
            return io.BufferedReader(_FragmentStream(self.path, self._pixel_data_offset))

    def _decode_frames(self) -> Iterator[tuple[NDArray[Any], bool]]:
        """Yield each frame's stored samples, and whether they are YCbCr."""
        header = self._header
        is_ycbcr = str(header.get("PhotometricInterpretation")).startswith(("YBR_FULL", "YBR_PARTIAL"))
        options = as_pixel_options(header, **self._pixel_options)
        with self._open_data(self._pixel_data_offset) as data:
            if self._is_encapsulated and self._syntax != uid.RLELossless:
                # Headers misstate the size and the sample type, so this only bounds the allocation.
                max_byte_count = 16 * header.Rows * header.Columns
                offsets = options.get("extended_offsets")
                for frame in generate_frames(data, number_of_frames=self.frame_count, extended_offsets=offsets):
                    samples, is_frame_ycbcr = decode_codestream(frame, is_ycbcr, max_byte_count)
                    if header.get("PixelRepresentation") == 1 and samples.dtype == np.uint16:  # JPEG has no sign
                        unused_bit_count = 16 - header.BitsStored
                        samples = (samples << unused_bit_count).view(np.int16) >> unused_bit_count
                    yield samples, is_frame_ycbcr
                return
            is_as_declared = self._is_encapsulated or self._syntax == uid.ExplicitVRBigEndian
            syntax = self._syntax if is_as_declared else uid.ExplicitVRLittleEndian
            options.setdefault("planar_configuration", 0)
            if options["photometric_interpretation"] == "YBR_PARTIAL_422":  # the same layout, which pydicom unpacks
                options["photometric_interpretation"] = "YBR_FULL_422"
            for samples, _ in get_decoder(syntax).iter_array(data, raw=True, **options):
                yield samples.astype(samples.dtype.newbyteorder("="), copy=False), is_ycbcr

    def _read_intact_frames(self) -> Iterator[NDArray[Any]]:
        """Yield the samples up to the first damaged frame, which `__iter__` reports."""
        with suppress(FileError), _translate_errors(self.path):
            yield from (samples for samples, _ in self._decode_frames())


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(path, error.strerror or "the DICOM file is damaged or cut short") from error
    except UnknownCodestreamError as error:
        raise FileError(path, "its frames are damaged, or are not JPEG, JPEG-LS, JPEG 2000, JPEG XL or RLE") from error
    except Exception as error:  # pydicom raises many types, and their messages can quote a patient field
        raise FileError(path, "the DICOM file is damaged, is cut short or holds no image") from error


class _FragmentStream(io.RawIOBase):
    """The fragments of encapsulated pixel data as one seekable file, so that an hour of video is never in memory."""

    def __init__(self, path: Path, pixel_data_offset: int) -> None:
        self._file = file = path.open("rb")
        file.seek(pixel_data_offset)
        parse_basic_offsets(file)
        self._offsets = np.array(parse_fragments(file)[1]) + 8  # past each item's tag and length
        lengths = []
        for offset in self._offsets:
            file.seek(offset - 4)
            lengths.append(min(int.from_bytes(file.read(4), "little"), path.stat().st_size - offset))
        self._starts = np.cumsum([0, *lengths])
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, int(self._starts[-1]))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1]:
            return 0
        fragment = np.searchsorted(self._starts, self._position, side="right") - 1
        self._file.seek(self._offsets[fragment] + self._position - self._starts[fragment])
        byte_count = self._file.readinto(memoryview(buffer)[: self._starts[fragment + 1] - self._position])
        self._position += byte_count
        return byte_count

    def close(self) -> None:
        self._file.close()
        super().close()
