"""How often the quality readings flag real frames, by their label in quality_labels.csv: quality.py DATA.

The labels are model-labelled, from contact sheets. Frames that could be called either usable or not are left out.
"""

import csv
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import cv2

from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.results.quality import measure_quality

cv2.setNumThreads(1)
problems, seconds = defaultdict[tuple[str, str], Counter[str | None]](Counter), []
for row in csv.DictReader(Path(__file__).with_name("quality_labels.csv").read_text().splitlines()):
    pixels = read_image(Path(sys.argv[1]) / row["path"])
    image = resize_image(pixels[find_field(pixels).slices], 352, 352)
    start = time.process_time()
    problems[row["split"], row["label"]][measure_quality(image).problem] += 1
    seconds.append(time.process_time() - start)
for (split, label), counts in sorted(problems.items()):
    print(
        f"{split}, {label}: {counts.total() - counts[None]} of {counts.total()} flagged, {counts[label]} by that name"
    )
print(f"{1000 * sum(seconds) / len(seconds):.1f} ms of CPU time a frame")
