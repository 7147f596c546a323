import numpy as np
import pytest

from endolens.core.arrays import Box
from endolens.results.findings import find_regions


def test_low_confidence_regions_are_dropped_and_nested_regions_are_separate():
    logits = np.full((40, 40), -9, np.float32)
    logits[2:20, 2:20], logits[6:16, 6:16], logits[10:12, 10:12], logits[30:34, 30:34] = 5, -9, 7, 1
    confident = find_regions(logits, Box(100, 0, 140, 40), 0.5, 0.9)
    assert [(each.box, each.area) for each in confident] == [((110, 10, 112, 12), 4), ((102, 2, 120, 20), 224)]
    assert len(find_regions(logits, Box(100, 0, 140, 40), 0.5, 0)) == 3


def test_presence_selects_regions_without_changing_their_outlines():
    logits, field = np.full((40, 40), -9, np.float32), Box(0, 0, 40, 40)
    logits[2:10, 2:10], logits[30:34, 30:34] = 8, 1
    presence = np.full((10, 10), -3, np.float32)
    presence[6:, 6:] = 3
    (faint,) = find_regions(logits, field, 0.5, 0.5, presence)
    assert faint.confidence == pytest.approx(1 / (1 + np.exp(-3)))
    assert np.array_equal(faint.region, find_regions(logits, field, 0.5, 0)[1].region) and faint.box == (30, 30, 34, 34)
