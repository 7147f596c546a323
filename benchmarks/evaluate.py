"""The whole `endolens evaluate --predictions` command against a plain PySODMetrics loop on the same files.

    python benchmarks/evaluate.py data/test/etis [--predictions DIR] [--frames 200] [--protocol standard]

Without --predictions, the maps are `lite`'s own, saved as 8-bit PNG. Frames repeat to fill --frames.
It needs `pip install --no-deps pysodmetrics==1.6.2`.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import py_sod_metrics as sod

import endolens
from endolens.datasets.pairing import list_named_images


def link_inputs(dataset: Path, predictions: Path | None, frame_count: int, working_directory: Path) -> None:
    files = {role: list_named_images(dataset / role) for role in ("images", "masks")}
    if predictions is None:
        (predictions := working_directory / "maps").mkdir()
        results = endolens.load().map(files["images"].values(), restore=False)
        for name, result in zip(files["images"], results, strict=True):
            cv2.imwrite(str(predictions / f"{name}.png"), cv2.convertScaleAbs(result.probability, alpha=255))
    directories = {
        "set/images": files["images"],
        "set/masks": files["masks"],
        "predictions": list_named_images(predictions),
    }
    for directory, paths in directories.items():
        (working_directory / directory).mkdir(parents=True)
        for index, name in zip(range(frame_count), itertools.cycle(files["images"])):
            (working_directory / directory / f"{index}{paths[name].suffix}").symlink_to(paths[name].resolve())


def run_reference_loop(working_directory: Path, protocol: str) -> dict[str, float]:
    measures = sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure(), sod.MAE()
    predictions, stretch = list_named_images(working_directory / "predictions"), protocol == "pranet"
    for name, path in list_named_images(working_directory / "set/masks").items():
        truth, prediction = (cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in (path, predictions[name]))
        pair = (prediction, truth) if stretch else (prediction / 255, truth > 128)
        for measure in measures:
            measure.step(*pair, normalize=stretch)
    results = {key: value for measure in measures for key, value in measure.get_results().items()}
    e_measure = results["em"]["curve"].mean() if stretch else results["em"]["adp"]
    return {"s_measure": results["sm"], "e_measure": e_measure, "weighted_f": results["wfm"], "mae": results["mae"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--predictions", type=Path)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--protocol", choices=("standard", "pranet"), default="standard")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        working_directory = Path(directory)
        link_inputs(arguments.dataset, arguments.predictions, arguments.frames, working_directory)
        command = ["evaluate", "set", "--predictions", "predictions", "-o", "out", "--protocol", arguments.protocol]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "endolens", *command], cwd=working_directory, check=True, stdout=subprocess.DEVNULL
        )
        middle = time.perf_counter()
        expected = run_reference_loop(working_directory, arguments.protocol)
        endolens_s, reference_s = middle - start, time.perf_counter() - middle
        scores = json.loads((working_directory / "out/summary.json").read_text())["datasets"]["set"]
    print(
        f"endolens {endolens_s:.2f} s, PySODMetrics {reference_s:.2f} s, {reference_s / endolens_s:.1f} times as fast"
    )
    print(f"Largest difference in a mean: {max(abs(scores[key] - value) for key, value in expected.items()):.1e}")


if __name__ == "__main__":
    main()
