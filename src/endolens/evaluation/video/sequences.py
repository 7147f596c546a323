"""Scoring a dataset's directories of consecutive frames as videos."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from endolens.core.parallel import map_in_order
from endolens.core.progress import track_progress
from endolens.datasets.groups import is_video_directory
from endolens.datasets.samples import Dataset, Sample
from endolens.evaluation.video.evaluator import VideoScorer
from endolens.evaluation.video.ground_truth import FrameGroundTruth
from endolens.inference.predictor import Predictor
from endolens.inference.video.smoothing import Smoother
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import Frame, RgbBuffer
from endolens.media.directories import get_natural_sort_key
from endolens.media.images import read_image

DEFAULT_FRAME_RATE = 25.0


def find_sequences(dataset: Dataset, accepts_any_name: bool) -> dict[str, list[Sample]]:
    """Return the frames of each sequence of `dataset` in natural order, by the sequence's path.

    A sequence is a directory of at least two frames. Unless `accepts_any_name`, its path must have a part like seq12,
    video_3 or clip-7, and each frame's name a number.
    """
    directories = defaultdict[str, list[Sample]](list)
    for sample in dataset.samples:
        directories[posixpath.dirname(f"{dataset.name}/{sample.name}")].append(sample)
    return {
        name: sorted(samples, key=lambda sample: get_natural_sort_key(sample.name))
        for name, samples in directories.items()
        if len(samples) > 1 and (accepts_any_name or _has_sequence_names(name, samples))
    }


def _has_sequence_names(directory: str, samples: Sequence[Sample]) -> bool:
    return is_video_directory(directory) and all(re.search("[0-9]", each.image.stem) for each in samples)


def score_sequence(
    name: str,
    samples: Sequence[Sample],
    predictor: Predictor,
    class_indices: Sequence[int],
    *,
    frame_rate: float,
    smoothing: bool,
) -> list[VideoScorer]:
    """Return the scores of each mask plane of `samples`, taken as a video.

    Args:
        name: The label of the progress bar.
        samples: The frames in order.
        predictor: The model.
        class_indices: For each mask plane, its class's index in the model.
        frame_rate: The assumed frames per second.
        smoothing: As in `Predictor.stream`.
    """
    scorers = [VideoScorer(index) for index in class_indices]
    images = map_in_order(lambda sample: RgbBuffer(read_image(sample.image)), samples)
    frames = (Frame(image, index, index / frame_rate) for index, image in enumerate(images))
    tracker, smoother = Tracker(verifier=predictor.verifier), Smoother(predictor.classes) if smoothing else None
    results = predictor.stream_frames(frames, tracker, restore=False, every=1, smoother=smoother)
    with closing(images), closing(results), track_progress(name, len(samples)) as advance:
        for sample, result in zip(samples, results, strict=True):
            target = sample.read_target()
            for plane_index, scorer in enumerate(scorers):
                scorer.add_frame(result, FrameGroundTruth.from_target(target, plane_index))
            advance(1)
    return scorers
