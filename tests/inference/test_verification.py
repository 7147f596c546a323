import copy
from pathlib import Path

import numpy as np
import pytest
from clips import read_csv, read_video, write_video
from color_model import BLUE, CYAN, GREEN, draw_discs, save_color_model

import endolens
from endolens.core.errors import UsageError
from endolens.inference.predictor import Predictor
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.video.tracking import Tracker
from endolens.inference.video.verification import Verifier
from endolens.modelfile.info import ClassSpec, ModelInfo

BACKGROUND = np.full((128, 128, 3), (150, 80, 70), np.uint8)
TRUE_DISC, FALSE_DISC = ((40, 64), 18, CYAN), ((95, 64), 14, GREEN)
GREEN_CHANNEL, BLUE_CHANNEL = 1, 2


class ChannelRuntime:
    """A model whose class of each name is the pixels where that channel exceeds red. It records its inputs."""

    path, concurrency = Path("channels.onnx"), 1

    def __init__(self, **channels):
        classes = [ClassSpec(name=name, min_confidence=0.5) for name in channels]
        self.info = ModelInfo(
            architecture="lite", options={}, input_size=128, restores=False, parameters=0, gmac=0.0, classes=classes
        )
        self.channels, self.inputs = list(channels.values()), []

    def run(self, image, *, restore, alone):
        self.inputs.append(image)
        return RuntimeOutputs((image[..., self.channels].transpose(2, 0, 1) - image[..., 0].astype(np.float32)) / 30)


def make_predictor(**channels):
    """The model finds green and cyan. Its verifier finds blue and cyan."""
    predictor = Predictor(ChannelRuntime(**channels or {"polyp": GREEN_CHANNEL}), crop=False)
    predictor.verifier = Verifier(ChannelRuntime(polyp=BLUE_CHANNEL), predictor.class_names)
    return predictor


def list_tracks(results):
    return [[finding.track for finding in result.findings] for result in results]


def test_still_loses_rejected_findings_and_gets_the_verifiers_outline():
    image = draw_discs(BACKGROUND, ((40, 64), 25, BLUE), TRUE_DISC, FALSE_DISC, ((100, 20), 10, BLUE))
    result = make_predictor()(image)
    assert [finding.box for finding in result.findings] == [(15, 39, 66, 90)]
    assert np.array_equal(result.mask, draw_discs(BACKGROUND, ((40, 64), 25, BLUE))[..., 2] > 100)


def test_one_outline_replaces_the_fragments_of_a_finding():
    image = draw_discs(BACKGROUND, ((64, 64), 40, BLUE), ((50, 64), 8, CYAN), ((80, 64), 8, CYAN))
    assert len(make_predictor()(image).findings) == 1


def test_verifier_does_not_run_without_findings():
    (predictor := make_predictor())(BACKGROUND)
    list(predictor.stream([BACKGROUND, draw_discs(BACKGROUND, TRUE_DISC), *[BACKGROUND] * 4], smoothing=False))
    assert not predictor.verifier.runtime.inputs


def test_classes_that_the_verifier_lacks_are_not_checked():
    predictor = make_predictor(dye=GREEN_CHANNEL, polyp=GREEN_CHANNEL)
    image = draw_discs(BACKGROUND, TRUE_DISC, FALSE_DISC)
    for result in (predictor(image), [*predictor.stream([image] * 4)][-1]):
        assert sorted((each.class_index, each.class_name) for each in result.alarms) == [(0, "dye")] * 2 + [
            (1, "polyp")
        ]


def test_verifier_without_a_common_class_is_refused():
    with pytest.raises(UsageError, match="it finds polyp, and the model finds ulcer"):
        make_predictor(ulcer=GREEN_CHANNEL)


def test_accepted_track_costs_one_check_and_is_not_delayed():
    predictor = make_predictor()
    assert list_tracks(predictor.stream([draw_discs(BACKGROUND, TRUE_DISC)] * 30)) == [[None]] * 3 + [[1]] * 27
    assert len(predictor.verifier.runtime.inputs) == 1


def test_rejected_track_is_dropped_and_rechecked_with_backoff():
    predictor = make_predictor()
    assert list_tracks(predictor.stream([draw_discs(BACKGROUND, FALSE_DISC)] * 50)) == [[None]] * 3 + [[]] * 47
    assert len(predictor.verifier.runtime.inputs) == 3  # at 0.12 s, 0.32 s and 0.92 s


def make_late_agreement_frames():
    """One disc, which the verifier accepts only in frame 5, the most confident."""
    return [draw_discs(BACKGROUND, ((64, 64), 20, (30, 255, 200) if index == 5 else GREEN)) for index in range(10)]


def test_later_check_uses_the_best_frame_and_can_confirm_the_track():
    results = make_predictor().stream(make_late_agreement_frames(), smoothing=False)
    assert list_tracks(results) == [[None]] * 3 + [[]] * 5 + [[1]] * 2


def test_pending_check_survives_a_saved_state():
    results = list(
        Predictor(ChannelRuntime(polyp=GREEN_CHANNEL), False).stream(make_late_agreement_frames(), smoothing=False)
    )
    original, restored = (Tracker(verifier=make_predictor().verifier) for _ in range(2))
    for result in results[:7]:
        original.update(result)
    restored.set_state(copy.deepcopy(original.get_state()))
    assert [[each.track for each in restored.update(result)] for result in results[7:]] == [[], [1], [1]]


@pytest.mark.extras
def test_predict_drops_a_rejected_track_from_its_outputs(tmp_path, run_command_in_process):
    model = save_color_model(tmp_path / "model.onnx", ("polyp", "b", "c"), (0.9, 0.999999999, 0.9))
    verifier = save_color_model(tmp_path / "verifier.onnx", ("a", "polyp", "d"))
    frame = draw_discs(BACKGROUND, TRUE_DISC, FALSE_DISC)
    video, output_directory = write_video(tmp_path / "a.mp4", [frame] * 10), tmp_path / "out"
    arguments = ["predict", video, "-o", output_directory, "--model", model, "--no-redact", "--no-crop"]
    run_command_in_process(*arguments, "--verify", verifier)
    assert [row["track"] for row in read_csv(output_directory / "tracks.csv")] == ["1"]
    false_rows = [row for row in read_csv(output_directory / "findings.csv") if int(row["x0"]) > 64]
    assert [(row["frame"], row["track"]) for row in false_rows] == [("0", ""), ("1", ""), ("2", "")]
    (overlay_path,) = (output_directory / "overlays").iterdir()
    difference = np.abs(read_video(overlay_path)[-1][0].astype(int) - read_video(video)[-1][0]).max(axis=2)
    assert difference[56:72, 16:28].max() > 60 > difference[56:72, 104:116].max()
    with pytest.raises(UsageError, match=r"other settings \(verify\)"):
        run_command_in_process(*arguments, "--verify", "none", "--resume")
    assert len(endolens.load(model, crop=False, verify=verifier)(frame).findings) == 1
