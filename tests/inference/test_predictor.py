import cv2
import numpy as np
import pytest
from clips import compute_mae, write_video
from PIL import Image

import endolens
from endolens.core.errors import FileError, UsageError
from endolens.datasets.folder import open_dataset
from endolens.metrics.restoration import psnr


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_result_is_at_the_inputs_size_and_its_attributes_are_consistent(predictor, scene):
    result = predictor(scene.polyp)
    assert (result.mask.dtype, result.probability.dtype, result.restored.dtype) == (bool, np.float32, np.uint8)
    assert result.probability.shape == scene.mask.shape
    assert compute_dice(result.mask, scene.mask) > 0.8
    (finding,) = result.findings
    rows, columns = np.nonzero(result.mask)
    assert finding.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert finding.area == result.mask.sum() == round(finding.area_fraction * result.field.area)
    presence = cv2.resize(result.presence[0], result.field.size)[result.mask[result.field.slices]].mean()
    assert np.log(finding.confidence / (1 - finding.confidence)) == pytest.approx(presence, abs=1e-3)
    assert (result.probability[result.mask] >= 0.5).all()
    assert result._repr_png_().startswith(b"\x89PNG")


def test_path_pil_and_array_agree(predictor, scene, tmp_path):
    Image.fromarray(scene.polyp).save(tmp_path / "a.png")
    sources = (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(scene.polyp).convert("RGBA"))
    assert all(result.findings == predictor(scene.polyp).findings for result in predictor.map(sources))


def test_margins_change_only_the_coordinates_and_are_untouched(predictor, scene):
    cropped = predictor(scene.polyp[predictor(scene.polyp).field.slices])
    padded = np.pad(cropped.image, ((41, 90), (333, 12), (0, 0)), constant_values=8)
    cv2.putText(padded, "PATIENT", (20, 100), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 255), 2)
    result = predictor(padded)
    assert np.array_equal(result.mask[41:-90, 333:-12], cropped.mask)
    outside = np.ones(padded.shape[:2], bool)
    outside[result.field.slices] = False
    assert np.array_equal(result.restored[outside], padded[outside])
    assert np.array_equal(result.overlay[outside], padded[outside])
    assert not result.probability[outside].any()


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (288, 384)])
def test_blank_frame_gives_an_empty_mask(predictor, level, shape):
    result = predictor(np.full((*shape, 3), level, np.uint8))
    assert result.mask.shape == shape and not result.mask.any() and not result.findings
    assert result.restored.shape == (*shape, 3)


def test_restoration_clears_fog_and_leaves_a_clean_frame(predictor, real_data_directory):
    clean = predictor(min((real_data_directory / "train/kvasir/images").iterdir()))
    assert compute_mae(clean.restored, clean.image) < 1.5
    foggy = (0.6 * clean.image + 0.4 * 230).astype(np.uint8)
    assert compute_mae(predictor(foggy).restored, clean.image) < compute_mae(foggy, clean.image) / 2


def test_the_bundled_endocaver_outlines_and_restores_the_papers_degradation(real_data_directory):
    endocaver, scores, gains = endolens.load("endocaver", device="cpu"), [], []
    for sample in open_dataset(real_data_directory / "degraded/aligned/kvasir").samples[:6]:
        image, mask, clean = sample.read()
        result = endocaver(image)
        scores.append(compute_dice(result.mask, mask))
        gains.append(psnr(result.restored, clean) - psnr(image, clean))
    assert np.median(scores) > 0.7 and np.mean(gains) > 3


def test_skipping_restoration_keeps_the_mask(predictor, scene):
    result = predictor(scene.polyp, restore=False)
    assert result.restored is None
    assert np.array_equal(result.mask, predictor(scene.polyp).mask)


def test_reusing_a_buffer_does_not_change_an_earlier_result(predictor, scene):
    buffer = scene.polyp.copy()
    result = predictor(buffer)
    buffer[:] = 0
    assert np.array_equal(result.image, scene.polyp)


def test_stream_of_a_file_matches_its_frames(predictor, scene, tmp_path):
    frames = [scene.empty] * 2 + [scene.polyp] * 6
    from_file = list(predictor.stream(write_video(tmp_path / "a.mp4", frames)))
    from_frames = list(predictor.stream((pixels, index / 25) for index, pixels in enumerate(frames)))
    for results in (from_file, from_frames):
        assert [[each.track for each in result.findings] for result in results] == [[]] * 2 + [[None]] * 3 + [[1]] * 3
    assert compute_dice(from_file[-1].mask, from_frames[-1].mask) > 0.97
    assert compute_mae(from_file[-1].restored, from_frames[-1].restored) < 3
    assert compute_mae(from_file[-1].overlay, from_frames[-1].overlay) < 3
    assert compute_mae(from_file[-1].overlay, from_file[-1].image) > 0.1
    assert [result.frame for result in predictor.stream(frames, every=3)] == [0, 3, 6]


def test_stream_does_not_read_ahead(predictor, scene):
    frames = iter([scene.polyp] * 3)
    next(predictor.stream(frames))
    assert len(list(frames)) == 2


@pytest.mark.parametrize("image", [np.zeros((8, 8, 3)), np.zeros((8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), 3])
def test_invalid_array_is_rejected(predictor, image):
    with pytest.raises(UsageError):
        predictor(image)


@pytest.mark.extras
def test_torch_and_onnx_runtimes_agree(predictor, scene):
    from endolens.modelfile.locate import locate_model

    onnx_result, torch_result = (
        predictor(scene.polyp),
        endolens.load(locate_model("lite", for_torch=True), device="cpu")(scene.polyp),
    )
    assert np.abs(onnx_result.probability - torch_result.probability).max() < 0.03
    assert compute_mae(onnx_result.restored, torch_result.restored) < 0.2


@pytest.mark.extras
def test_invalid_model_errors_name_the_fix(tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'lite'"):
        endolens.load("light")
    with pytest.raises(endolens.EndolensError, match="endolens train"):
        endolens.load("pfnet")
    for name, cause in (("m.pt", "pickled"), ("m.onnx", "not a readable"), ("m.safetensors", "not a readable")):
        (tmp_path / name).write_bytes(b"junk" * 9)
        with pytest.raises(FileError, match=cause):
            endolens.load(tmp_path / name)
