"""How often the tracker merges two lesions or splits one: tracking.py SEQUENCES STILLS.

Clips are spliced from labelled frames, and each mask's largest region is the finding, so no network runs.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from endolens.core.arrays import Box, Pixels
from endolens.datasets.folder import open_datasets
from endolens.inference.video.motion import MotionFrame, estimate_motion
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import RgbBuffer
from endolens.media.field_of_view import find_field
from endolens.media.resizing import resize_image
from endolens.results.findings import find_regions
from endolens.results.result import Result

SIZE, FRAME_RATE, SEGMENT_LENGTH, STILL_COUNT = 256, 25, 8, 60
FIELD = Box.from_size(SIZE, SIZE)
LabelledFrame = tuple[Pixels, Pixels]
Segment = Sequence[LabelledFrame]
rng = np.random.default_rng(0)


def read_frames(directory: str, count: int | None = None) -> dict[Path, list[LabelledFrame]]:
    """Return the fields of view and their masks, by the images' directory."""
    samples, frames = open_datasets([Path(directory)])[0].samples, dict[Path, list[LabelledFrame]]()
    for sample in samples[:: len(samples) // count if count else 1][:count]:
        image, mask, _ = sample.read()
        slices = find_field(image).slices
        frame = resize_image(image[slices], SIZE, SIZE), cv2.resize(mask[slices].astype(np.uint8), FIELD.size)
        frames.setdefault(Path(sample.name).parent, []).append(frame)
    return frames


def render_pan(frame: LabelledFrame, angle: float = 0, zoom: float = 1, gain: float = 1) -> Segment:
    """Return a slow pan over `frame`, with sensor noise."""
    transform, step = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), angle, 1.15 * zoom), rng.uniform(-2, 2, 2)
    frames = []
    for _ in range(SEGMENT_LENGTH):
        transform[:, 2] += step
        image, mask = (cv2.warpAffine(each, transform, FIELD.size) for each in frame)
        noise = 3 * rng.standard_normal(image.shape, np.float32)
        frames.append(((gain * image + noise).clip(0, 255).astype(np.uint8), mask))
    return frames


def render_second_look(frame: LabelledFrame) -> Segment:
    return render_pan(frame, rng.uniform(-20, 20), rng.uniform(0.85, 1.2), rng.uniform(0.8, 1.2))


def move_mask(frame: LabelledFrame) -> LabelledFrame | None:
    """Return `frame` with its mask on the tissue beside the lesion, or None if there is no room."""
    image, mask = frame
    x, _, width, _ = cv2.boundingRect(mask)
    return (image, np.roll(mask, width if x < SIZE - x - width else -width, axis=1)) if width < SIZE / 3 else None


def is_one_track(first: Segment, gap: Segment, gap_s: float, second: Segment) -> bool | None:
    """Return whether both segments have a track number in common, or None if either has no track."""
    tracker, previous, numbers, gap = Tracker(), None, [], gap if gap_s else []
    for index, (image, mask) in enumerate([*first, *gap, *second]):
        logits = mask.astype(np.float32) * 20 - 10
        findings = sorted(find_regions(logits, FIELD, 0.5, 0), key=lambda finding: -finding.area)[:1]
        frame = index + (round(gap_s * FRAME_RATE) - len(gap)) * (index >= len(first) + len(gap))
        result = Result(findings, FIELD, ("polyp",), RgbBuffer(image), image, logits[None])
        current = MotionFrame.from_crop(image, FIELD)
        result.frame, result.time_s = frame, frame / FRAME_RATE
        result.motion, previous = previous and estimate_motion(previous, current), current
        numbers.append({finding.track for finding in tracker.update(result)} - {None})
    before, after = set().union(*numbers[: len(first)]), set().union(*numbers[-len(second) :])
    return bool(before & after) if before and after else None


def generate_cases(sequences: str, stills: str) -> Iterator[tuple[str, Segment, list[tuple[Segment, Segment]]]]:
    """Yield each case's name, the frames between its segments, and its pairs of segments."""
    videos = list(read_frames(sequences).values())
    gap = [frame for video in videos for frame in video if not frame[1].any()][:2]
    segments = []
    for video in videos:
        visible = [frame for frame in video if frame[1].any()]
        starts = range(0, len(visible) - SEGMENT_LENGTH + 1, SEGMENT_LENGTH)
        segments.append([visible[start : start + SEGMENT_LENGTH] for start in starts])
    pairs = [pair for a, b in itertools.permutations(segments, 2) for pair in zip(a, b, strict=False)]
    yield "sequences, two lesions", gap, pairs
    yield "sequences, one lesion", gap, [pair for each in segments for pair in itertools.pairwise(each)]
    frames = [frame for group in read_frames(stills, STILL_COUNT).values() for frame in group if frame[1].any()]
    pans = [render_pan(frame) for frame in frames]
    yield "pans, two lesions", gap, list(itertools.pairwise(pans))
    yield "pans, one lesion", gap, list(zip(pans, map(render_second_look, frames), strict=True))
    neighbors = [(pan, render_pan(moved)) for pan, moved in zip(pans, map(move_mask, frames), strict=True) if moved]
    yield "pans, a second finding beside the first", gap, neighbors


if __name__ == "__main__":
    for name, gap_frames, segment_pairs in generate_cases(*sys.argv[1:]):
        for seconds in (0, 0.4, 5):
            outcomes = [is_one_track(first, gap_frames, seconds, second) for first, second in segment_pairs]
            counts = [outcomes.count(value) for value in (True, False, None)]
            print(f"{name}, {seconds} s apart: one track {counts[0]}, two tracks {counts[1]}, untracked {counts[2]}")
