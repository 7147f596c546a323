"""What `--verify large` removes, loses and costs: verification.py SEQUENCES POLYP_FREE_IMAGES.

Videos are the real sequences, and one-second pans over stills: over the polyp-free images that raise a false alarm,
and over every eighth frame of the sequences. The same stills measure verification without tracks.
"""

import copy
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

import endolens
from endolens.core.arrays import Mask, Pixels
from endolens.datasets.folder import open_datasets
from endolens.inference.video.tracking import Tracker
from endolens.media.directories import list_image_files
from endolens.media.images import read_image

PAN_RATE = 10
LabelledFrame = tuple[Pixels, Mask]
cv2.setNumThreads(1)
verified = endolens.load(verify="large", threads=1)
plain = copy.copy(verified)
plain.verifier = None


def render_pan(image: Pixels, mask: Mask) -> list[LabelledFrame]:
    return [(np.roll(image, shift, axis=1), np.roll(mask, shift, axis=1)) for shift in range(PAN_RATE + 1)]


def measure_videos(name: str, videos: Iterable[list[LabelledFrame]], rate: float) -> None:
    """Track each video's findings with and without the verifier. A true track is mostly on the mask in some frame."""
    counts, seconds = np.zeros((2, 3), int), np.zeros(2)
    for video in videos:
        start = time.process_time()
        results = list(plain.stream([image for image, _ in video], restore=False, rate=rate))
        seconds[0] += time.process_time() - start
        for index, verifier in enumerate((None, verified.verifier)):
            tracker, numbers, true_numbers = Tracker(verifier=verifier), set[int](), set[int]()
            start = time.process_time()
            for result, (_, mask) in zip(results, video, strict=True):
                for finding in tracker.update(result):
                    if finding.track:
                        numbers.add(finding.track)
                        if mask[finding.box.slices][finding.region].mean() > 0.5:
                            true_numbers.add(finding.track)
            seconds[1] += (time.process_time() - start) * (1 if verifier else -1)
            counts[index] += len(numbers - true_numbers), len(true_numbers), bool(true_numbers)
    false, true, found = (f"{before} to {after}" for before, after in counts.T)
    print(f"{name}: false tracks {false}, true tracks {true}, videos with the polyp tracked {found}")
    print(f"  CPU time {seconds[0]:.1f} s, plus {seconds[1]:.1f} s ({seconds[1] / seconds[0]:.0%})")


sequences: dict[Path, list[LabelledFrame]] = {}
for sample in open_datasets([Path(sys.argv[1])])[0].samples:
    sequences.setdefault(Path(sample.name).parent, []).append(sample.read()[:2])
polyps = [frame for video in sequences.values() for frame in video if frame[1].any()][::8]
paths = list_image_files(Path(sys.argv[2]))
false_alarms = [image for image in map(read_image, paths) if plain(image, restore=False).findings]

measure_videos("Sequences", sequences.values(), 25)
measure_videos(f"{len(polyps)} pans over polyps", (render_pan(*frame) for frame in polyps), PAN_RATE)
pans = (render_pan(image, np.zeros(image.shape[:2], bool)) for image in false_alarms)
measure_videos(f"{len(false_alarms)} pans over false alarms", pans, PAN_RATE)
remaining_count = sum(bool(verified(image, restore=False).findings) for image in false_alarms)
print(f"Stills with a false alarm, of {len(paths)}: {len(false_alarms)} to {remaining_count}")
for predictor in (plain, verified):
    pairs = [(predictor(image, restore=False).mask, mask) for image, mask in polyps]
    dice = np.array([2 * (actual & mask).sum() / (actual.sum() + mask.sum()) for actual, mask in pairs])
    print(f"Stills with a polyp, verified={predictor is verified}: Dice {dice.mean():.3f}, {np.sum(dice > 0)} found")
