"""Writing and reading small videos and DICOM files for tests, without the code under test."""

import csv
from fractions import Fraction

import av
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import ExplicitVRLittleEndian, VideoEndoscopicImageStorage, generate_uid

PATIENT = "Zzyzx^Testcase"


def write_video(path, frames, *, codec="libx264", rate=25, times=None, pix_fmt="yuv420p", options=None, **extras):
    with av.open(str(path), "w", container_options=extras.get("container_options")) as container:
        stream = container.add_stream(codec, rate, options or ({"crf": "12"} if codec == "libx264" else {}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        if codec != "libx264":
            stream.codec_context.bit_rate = 20_000_000
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if "aspect" in extras:
            stream.codec_context.sample_aspect_ratio = extras["aspect"]
        if "rotation" in extras:
            stream.set_display_rotation(extras["rotation"])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def read_video(path):
    with av.open(str(path)) as container:
        return [(frame.to_ndarray(format="rgb24"), frame.time) for frame in container.decode(video=0)]


def write_dicom(path, frames, *, syntax=ExplicitVRLittleEndian, fragments=None, **fields):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID = VideoEndoscopicImageStorage, generate_uid()
    dataset.PatientName, dataset.PatientID = PATIENT, "ID-ZZYZX"
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = len(frames), *frames[0].shape[:2]
    dataset.SamplesPerPixel = 3 if frames[0].ndim == 3 else 1
    dataset.PhotometricInterpretation, dataset.PlanarConfiguration, dataset.PixelRepresentation = "RGB", 0, 0
    dataset.BitsAllocated = dataset.BitsStored = 8 * frames[0].itemsize
    dataset.HighBit = dataset.BitsStored - 1
    dataset.PixelData = encapsulate(fragments, has_bot=False) if fragments else np.stack(frames).tobytes()
    dataset.update(fields)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def compute_mae(actual, expected):
    """Return the mean absolute error."""
    return np.abs(actual.astype(float) - expected).mean()
