"""Score the cecum estimate on procedures composed from frames that the scene classifier was not trained on.

    python recipes/evaluate_cecum_estimate.py DATA_DIRECTORY

A procedure is DURATION_S of insertion, a visit to the cecum, and DURATION_S of withdrawal. The visit shows random
cecum frames or, in every other procedure, valve, cecum and ileum frames. Each still is shown for one second.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from scene_data import crop_view, list_image_paths, load_samples

from endolens.inference.scenes import classify_scene
from endolens.inference.video.procedure import add_durations, summarise_procedure
from endolens.media.images import read_image
from endolens.results.records import FrameRecord
from endolens.results.scene import CECUM_CLASSES

DURATION_S, FRAME_RATE, TOLERANCE_S, PROCEDURE_COUNT = 300, 5, 5, 100
VISIT_DURATIONS_S = (0, 5, 10, 30)


def estimate_cecum_s(probabilities: np.ndarray) -> float | None:
    records = (
        FrameRecord(index, index / FRAME_RATE, True, None, None, None, probability)
        for index, probability in enumerate(probabilities.tolist())
    )
    return summarise_procedure(add_durations(records, len(probabilities) / FRAME_RATE)).cecum_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    data_directory, rng = parser.parse_args().data_directory, np.random.default_rng(0)
    stills = defaultdict(list)
    for sample in load_samples(data_directory, "test"):
        if sample.source == "landmarks":
            stills[sample.class_names[0]].append(classify_scene(sample.view).cecum_probability)
    paths = list_image_paths(data_directory / "test/sequences/images")
    sequences = [classify_scene(crop_view(read_image(path))).cecum_probability for path in paths]

    def draw_stills(class_name: str, duration_s: int) -> np.ndarray:
        return rng.choice(stills[class_name], duration_s).repeat(FRAME_RATE)

    backgrounds = {
        "sequences": lambda: np.resize(np.roll(sequences, rng.integers(len(sequences))), DURATION_S * FRAME_RATE),
        "colon stills": lambda: draw_stills("colon", DURATION_S),
    }
    for name, draw_background in backgrounds.items():
        for visit_s in VISIT_DURATIONS_S:
            errors_s = []
            for index in range(PROCEDURE_COUNT):
                class_names = rng.choice(CECUM_CLASSES if index % 2 else CECUM_CLASSES[:1], visit_s)
                visit = [draw_stills(class_name, 1) for class_name in class_names]
                cecum_s = estimate_cecum_s(np.concatenate([draw_background(), *visit, draw_background()]))
                errors_s += [] if cecum_s is None else [abs(cecum_s - DURATION_S)]
            correct_count = sum(error_s <= TOLERANCE_S for error_s in errors_s) if visit_s else 0
            wrong_count, empty_count = len(errors_s) - correct_count, PROCEDURE_COUNT - len(errors_s)
            print(f"{name}, visit of {visit_s} s: {correct_count} correct, {wrong_count} wrong, {empty_count} empty")


if __name__ == "__main__":
    main()
