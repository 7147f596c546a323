"""True and false matches of the frame hash on public data: `python benchmarks/hashes.py data`."""

import io
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from endolens.core.arrays import Pixels
from endolens.datasets.folder import open_dataset
from endolens.datasets.hashes import compute_frame_hash, find_near_duplicates, pack_hashes
from endolens.media.images import encode_image, read_image


def compress_jpeg(pixels: Pixels, quality: int = 85) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(encode_image(pixels, ".jpg", quality))))


def add_text_panel(pixels: Pixels, level: int) -> Pixels:
    height, width = pixels.shape[:2]
    frame = np.pad(pixels, ((20, 20), (width // 2, 20), (0, 0)), constant_values=level)
    cv2.putText(frame, "ID 12345", (5, height // 4), cv2.FONT_HERSHEY_SIMPLEX, width / 1200, (255, 255, 255))
    return compress_jpeg(frame)


TRANSFORMS = {
    "JPEG, quality 50": lambda pixels: compress_jpeg(pixels, 50),
    "squeezed to 224x224": lambda pixels: compress_jpeg(cv2.resize(pixels, (224, 224))),
    "black margins and text": lambda pixels: add_text_panel(pixels, 0),
    "dark grey margins and text": lambda pixels: add_text_panel(pixels, 16),
    "2% trimmed from each edge": lambda pixels: pixels[tuple(slice(n // 50, -n // 50) for n in pixels.shape[:2])],
    "mirrored": lambda pixels: pixels[:, ::-1].copy(),
}


def main(data_directory: Path) -> None:
    train, test = (
        {f.name: open_dataset(f).samples for f in sorted((data_directory / part).iterdir())}
        for part in ("train", "test")
    )
    hashes = {
        sample: compute_frame_hash(read_image(sample.image))
        for part in (train, test)
        for samples in part.values()
        for sample in samples
    }
    training_samples = [sample for samples in train.values() for sample in samples]
    packed = pack_hashes(hashes[sample] for sample in training_samples)
    print(f"{len(training_samples)} training frames in {len(packed)} characters")
    for name, transform in TRANSFORMS.items():
        copies = {sample: compute_frame_hash(transform(read_image(sample.image))) for sample in training_samples[::10]}
        matches = [find_near_duplicates([copy], pack_hashes([hashes[sample]]))[0] for sample, copy in copies.items()]
        print(f"{name}: {sum(matches)} of {len(matches)} copies found")
    for name, samples in test.items():
        matches = find_near_duplicates([hashes[sample] for sample in samples], packed)
        print(f"test/{name}: {sum(matches)} of {len(matches)} match a training frame")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
