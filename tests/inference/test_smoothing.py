import copy
from itertools import pairwise

import cv2
import numpy as np
import pytest
from clips import write_video

from endolens.core.arrays import Box
from endolens.inference.predictor import Predictor
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.video.motion import MotionFrame, estimate_motion
from endolens.inference.video.smoothing import Smoother
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import Frame, RgbBuffer
from endolens.modelfile.info import ClassSpec, ModelInfo
from endolens.results.result import Result

SIZE, GRID_SIZE, RADIUS = 128, 64, 18
WHOLE_FRAME = Box.from_size(SIZE, SIZE)


def make_tissue(seed):
    noise = cv2.resize(np.random.default_rng(seed).uniform(0.6, 1, (80, 160)), (4 * SIZE, 2 * SIZE))
    return (noise[..., None] * (220, 120, 100)).astype(np.uint8)


TISSUE = make_tissue(0)


def crop_tissue(offset=0, tissue=TISSUE):
    return np.ascontiguousarray(tissue[:SIZE, offset : offset + SIZE])


def make_logits(*centers):
    """Return a plane with a disc of RADIUS pixels at each (x, y)."""
    y, x = 2 * np.mgrid[:GRID_SIZE, :GRID_SIZE] + 1
    discs = [0.8 * (RADIUS - np.hypot(x - cx, y - cy)) for cx, cy in centers]
    return np.max([np.full(x.shape, -8), *discs], axis=0).clip(max=8).astype(np.float32)


def make_outputs(*planes, presence=1.0, residual=None):
    """`presence` is in logits above the minimum confidence. None stands for a model without a presence head."""
    presence = None if presence is None else np.full((len(planes), 4, 4), presence, np.float32)
    residual = None if residual is None else np.full((SIZE, SIZE, 3), residual, np.float32)
    return RuntimeOutputs(np.stack(planes), residual, presence)


class ScriptedRuntime:
    """Returns the given outputs in order."""

    def __init__(self, outputs, concurrency=1):
        classes = [ClassSpec(name=f"class{index}", min_confidence=0.5) for index in range(len(outputs[0].logits))]
        self.info = ModelInfo(
            architecture="lite", options={}, input_size=SIZE, restores=True, parameters=1, gmac=0.0, classes=classes
        )
        self.concurrency, self._outputs = concurrency, iter(outputs)

    def run(self, image, *, restore, alone):
        return next(self._outputs)


def stream_outputs(outputs, images=None, **options):
    predictor = Predictor(ScriptedRuntime(outputs), crop=False)
    return list(predictor.stream(images or [crop_tissue()] * len(outputs), **options))


def count_findings(results):
    return [len(result.findings) for result in results]


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_motion_follows_pan_and_change_of_field():
    image, field = crop_tissue(0), Box(6, 2, 126, 128)
    previous = MotionFrame.from_crop(image, WHOLE_FRAME)
    for current, expected_shift in [
        (MotionFrame.from_crop((0.8 * crop_tissue(4)).astype(np.uint8), WHOLE_FRAME), -4),
        (MotionFrame.from_crop(image[field.slices], field), 0),
    ]:
        motion = estimate_motion(previous, current)
        assert motion.similarity > 0.7
        expected = (50 + expected_shift, 40, 80 + expected_shift, 70)
        assert motion.move_box(Box(50, 40, 80, 70)) == pytest.approx(expected, abs=1)
    assert estimate_motion(previous, MotionFrame.from_crop(crop_tissue(0, make_tissue(1)), WHOLE_FRAME)).is_cut


@pytest.mark.parametrize("presence", [1.0, None])
def test_noisy_outline_is_steady_on_pan(presence):
    random = np.random.default_rng(0)
    noises = [cv2.resize(random.normal(0, 2, (8, 8)).astype(np.float32), (GRID_SIZE,) * 2) for _ in range(30)]
    outputs = [make_outputs(make_logits((90 - x, 64)) + noise, presence=presence) for x, noise in enumerate(noises)]
    changes = []
    for smoothing in (False, True):
        results = stream_outputs(outputs, [crop_tissue(x) for x in range(30)], smoothing=smoothing)
        masks = [np.roll(result.mask, x, axis=1) for x, result in enumerate(results)]
        changes.append(np.mean([1 - compute_dice(*pair) for pair in pairwise(masks)]))
    assert changes[1] < changes[0] / 4


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("camera_moves", [True, False])
def test_outline_does_not_trail_moving_target(camera_moves, every):
    centers = [(100 - 4 * index, 64) for index in range(18)]
    images = [crop_tissue(4 * index * camera_moves).copy() for index in range(18)]
    for image, center in zip(images, centers, strict=True):
        cv2.circle(image, center, RADIUS, (250, 170, 150), -1)
    outputs = [make_outputs(make_logits(center)) for center in centers[::every]]
    expected, actual = (stream_outputs(outputs, images, every=every, smoothing=each) for each in (False, True))
    pairs = [(first.mask, second.mask) for first, second in zip(expected, actual, strict=True)]
    lags = [np.nonzero(second)[1].mean() - np.nonzero(first)[1].mean() for first, second in pairs]
    assert min(compute_dice(*pair) for pair in pairs) > 0.88 and max(lags) < 3  # the target moves 4 per frame


def test_frames_after_cuts_equal_stills():
    images = [crop_tissue(0, make_tissue(seed)) for seed in range(4)]
    outputs = [make_outputs(make_logits((40 + 9 * index, 64)), presence=0.1, residual=-9 * index) for index in range(4)]
    for expected, actual in zip(
        *(stream_outputs(outputs, images, smoothing=each) for each in (False, True)), strict=True
    ):
        assert expected.findings and actual.findings == expected.findings
        assert np.array_equal(actual.probability, expected.probability)
        assert np.array_equal(actual.restored, expected.restored)


def test_target_that_leaves_a_static_view_is_dropped_at_once():
    images = [cv2.circle(crop_tissue().copy(), (64, 64), RADIUS, (60, 200, 60), -1)] * 8 + [crop_tissue()]
    outputs = [make_outputs(make_logits((64, 64)))] * 8 + [make_outputs(make_logits())]
    assert count_findings(stream_outputs(outputs, images)) == [1] * 8 + [0]


@pytest.mark.parametrize(("presence", "delay_frames"), [(0.1, 2), (5, 0)])
def test_onset_delay_is_bounded_beside_another_finding(presence, delay_frames):
    one, two = (
        make_outputs(make_logits(*centers), presence=presence) for centers in ([(30, 30)], [(30, 30), (95, 95)])
    )
    assert count_findings(stream_outputs([one] * 15 + [two] * 5)) == [1] * (15 + delay_frames) + [2] * (
        5 - delay_frames
    )


def test_brief_finding_is_suppressed_and_dropout_is_bridged():
    empty, disc = make_outputs(make_logits()), make_outputs(make_logits((64, 64)))
    results = stream_outputs([empty, disc, disc, empty, empty, empty] + [disc] * 8 + [empty, disc] + [empty] * 7)
    assert count_findings(results[:16]) == [0] * 8 + [1] * 8 and not results[-1].findings
    assert [result.findings[0].is_carried for result in results[13:16]] == [False, True, False]


def test_carried_finding_does_not_confirm_a_track():
    outputs = [make_outputs(make_logits((64, 64)), presence=value) for value in (1, 1, -0.2, -0.2, -0.2)]
    results = stream_outputs(outputs)
    assert count_findings(results) == [1] * 5 and not any(result.alarms for result in results)


def test_part_split_from_one_region_does_not_start_a_track():
    pair, joined = make_logits((30, 64), (90, 64)), make_logits((30, 64), (60, 64), (90, 64))
    joined[:, 24:36] = np.minimum(joined[:, 24:36], 0.2)
    results = stream_outputs([make_outputs(pair)] + [make_outputs(joined)] * 5)
    assert count_findings(results) == [2] * 6 and len(results[-1].alarms) == 1


def test_confidence_hysteresis_respects_minimum_confidence():
    outputs = [make_outputs(make_logits((64, 64)), presence=value) for value in [0.1, -0.4] * 6 + [-3] * 4]
    results = stream_outputs(outputs)
    assert count_findings(results[:12]) == [1] * 12 and not results[-1].findings
    assert min(finding.confidence for result in results for finding in result.findings) >= 0.5


def test_classes_are_smoothed_independently():
    empty, disc = make_logits(), make_logits((64, 64))
    results = stream_outputs([make_outputs(empty, disc)] * 6 + [make_outputs(disc, empty)])
    assert [(finding.class_index, finding.class_name) for finding in results[-1].findings] == [(1, "class1")]


def measure_brightness(residuals, **options):
    """Return the mean grey level of each input and each restored frame, on a pan with 1% exposure flicker."""
    images = [(crop_tissue(x) * (1 - 0.01 * (x % 2))).astype(np.uint8) for x in range(len(residuals))]
    results = stream_outputs([make_outputs(make_logits(), residual=each) for each in residuals], images, **options)
    return np.array([(result.image.mean(), result.restored.mean()) for result in results])


def test_restored_brightness_flickers_at_most_twice_the_input():
    residuals = np.random.default_rng(0).normal(-25, 8, 30)
    unsmoothed, smoothed = (measure_brightness(residuals, smoothing=each) for each in (False, True))
    ratios = [np.divide(*np.abs(np.diff(means, axis=0)).mean(axis=0)[::-1]) for means in (unsmoothed, smoothed)]
    assert ratios[0] > 4 and ratios[1] < 2


def test_restored_brightness_is_steady_when_the_field_jitters():
    smoother, previous, means = Smoother(ScriptedRuntime([make_outputs(make_logits())]).info.classes), None, []
    for index in range(6):
        field, buffer = Box(4 * (index % 2), 0, SIZE, SIZE), RgbBuffer(crop_tissue())
        crop, outputs = buffer.crop_and_resize(field, SIZE, SIZE), make_outputs(make_logits(), residual=-30)
        result, current = Result([], field, ("polyp",), buffer, crop, *outputs), MotionFrame.from_crop(crop, field)
        result.motion, previous = previous and estimate_motion(previous, current), current
        smoother.update(result)
        means.append(result.restored.mean())
    assert np.ptp(means) < 0.3  # the uncovered strip alone makes 0.94


def test_restoration_follows_fog_and_returns_to_the_input():
    changes = np.diff(measure_brightness([0] * 3 + [-30] * 20 + [0] * 30), axis=1)[:, 0]
    assert changes[2] == 0 and changes[22] == pytest.approx(-30, abs=4) and changes[-1] == 0


def test_saved_state_continues_identically():
    outputs = [make_outputs(make_logits((60 + index % 3, 64)), residual=-20 - index % 4) for index in range(8)]
    frames = [Frame(RgbBuffer(crop_tissue(index)), index, index / 25) for index in range(8)]

    def run_frames(start, stop, state=None):
        predictor = Predictor(ScriptedRuntime(outputs[start:]), crop=False)
        smoother = Smoother(predictor.classes)
        if state:
            smoother.set_state(copy.deepcopy(state))
        options = {"restore": True, "every": 1, "smoother": smoother, "first_frame": 5 if state else 0}
        return list(predictor.stream_frames(frames[start:stop], Tracker(), **options)), smoother.get_state()

    resumed, _ = run_frames(3, 8, run_frames(0, 5)[1])
    for expected, actual in zip(run_frames(0, 8)[0][5:], resumed, strict=True):
        assert np.array_equal(actual.logits, expected.logits) and np.array_equal(actual.restored, expected.restored)


def test_parallel_motion_equals_serial_motion(tmp_path):
    path = write_video(tmp_path / "pan.mp4", [crop_tissue(3 * index) for index in range(12)])
    outputs = [make_outputs(make_logits())] * 12
    parallel = list(Predictor(ScriptedRuntime(outputs, concurrency=4), crop=False).stream(path))
    serial = stream_outputs(outputs, [result.image for result in parallel])
    assert parallel[0].motion is None and parallel[1].motion.move_box(Box(50, 50, 70, 70)) == (47, 50, 67, 70)
    assert all(np.array_equal(a.motion.flow, b.motion.flow) for a, b in zip(parallel[1:], serial[1:], strict=True))


def test_failed_frame_does_not_block_the_next():
    class FailingBuffer(RgbBuffer):
        def crop_and_resize(self, box, width, height):
            raise ValueError("damaged frame")

    frames = [Frame((FailingBuffer if index == 2 else RgbBuffer)(crop_tissue()), index, index) for index in range(9)]
    predictor = Predictor(ScriptedRuntime([make_outputs(make_logits())] * 9, concurrency=3), crop=False)
    with pytest.raises(ValueError, match="damaged frame"):
        list(predictor.stream_frames(frames, Tracker(), restore=False, every=1))
