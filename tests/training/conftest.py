import cv2
import numpy as np
import pytest

import endolens
from endolens.media.images import write_image


def _write_disc_dataset(directory, frame_count=12, *, seed=0, empty_every=0, masks=True, clean=False):
    rng = np.random.default_rng(seed)
    for index in range(frame_count):
        texture = cv2.resize(rng.integers(0, 70, (6, 6, 3), np.uint8), (96, 80), interpolation=cv2.INTER_CUBIC)
        image, mask = texture + np.uint8([150, 60, 50]), np.zeros((80, 96), np.uint8)
        if not (empty_every and index % empty_every == 0):
            cv2.circle(mask, rng.integers(25, 55, 2).tolist(), int(rng.integers(12, 22)), 255, cv2.FILLED)
        image[mask > 0] += np.uint8([20, 110, 20])
        image, mask = np.pad(image, ((0, 0), (30, 10), (0, 0))), np.pad(mask, ((0, 0), (30, 10)))
        name = f"patient{index // 3}_{index}.png"
        write_image(directory / "images" / name, image // 2 if clean else image)
        if masks:
            write_image(directory / "masks" / name, mask > 0)
        if clean:
            write_image(directory / "clean" / name, image)
    return directory


@pytest.fixture(scope="session")
def write_disc_dataset():
    """Yellow discs on pink, between black margins. With `clean`, the images are half as bright as their targets."""
    return _write_disc_dataset


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    return _write_disc_dataset(tmp_path_factory.mktemp("data") / "discs", 15)


@pytest.fixture(scope="session")
def train_briefly():
    """`endolens.train` for two small steps on the CPU, from scratch unless `init` is given."""

    def train(dataset, output, *settings, **options):
        defaults = {"from_scratch": "init" not in options, "device": "cpu", "steps": 2, "batch_size": 4}
        return endolens.train(
            dataset, output, set=["data.size=64", "validation.checks=2", *settings], **defaults | options
        )

    return train
