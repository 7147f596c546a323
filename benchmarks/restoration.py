"""Measure restoration on real smoke, and how far it changes clean frames: restoration.py DATA_DIRECTORY [--model M]"""

import argparse
from pathlib import Path

import numpy as np

import endolens
from endolens.media.directories import list_image_files
from endolens.media.images import read_image
from endolens.metrics.restoration import MAX_PSNR_DB, psnr

VISIBLE_CHANGE_DB = 30
CLEAN_SETS = ("kvasir", "clinicdb", "colondb", "etis", "cvc300", "polypgen", "polyp-free")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--model", default="lite")
    arguments = parser.parse_args()
    predictor = endolens.load(arguments.model)
    smoke_directory = arguments.data_directory / "smoke/test"
    paths = list_image_files(smoke_directory / "images")
    scores = []
    for path, result in zip(paths, predictor.map(paths), strict=True):
        target = read_image(smoke_directory / "clean" / path.name)
        scores.append([psnr(image, target) for image in (result.image, result.restored)])
    # A pair whose two images are identical has an infinite PSNR, so its capped value would dominate the mean.
    distinct_scores = [pair for pair in scores if pair[0] < MAX_PSNR_DB]
    for label, pairs in (("smoke", scores), ("smoke, without identical pairs", distinct_scores)):
        before, after = np.mean(pairs, axis=0)
        print(f"{label}: {len(pairs)} pairs, {before:.2f} dB to {after:.2f} dB, a gain of {after - before:.2f} dB")
    for name in CLEAN_SETS:
        results = predictor.map(list_image_files(arguments.data_directory / "test" / name / "images"))
        values = np.array([psnr(result.restored, result.image) for result in results])
        changed_count = np.count_nonzero(values < VISIBLE_CHANGE_DB)
        print(f"{name}: {changed_count} of {len(values)} under {VISIBLE_CHANGE_DB} dB, mean {values.mean():.1f} dB")


if __name__ == "__main__":
    main()
