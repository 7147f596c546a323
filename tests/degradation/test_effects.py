import json
import math
from io import BytesIO

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from endolens.core.errors import UsageError
from endolens.degradation.apply import apply, apply_batched
from endolens.degradation.arrays import apply_to_pixels, degrade_pixels, sample_degradation
from endolens.degradation.effects.compression import Compression
from endolens.degradation.effects.fog import Fog
from endolens.degradation.effects.glare import Glare
from endolens.degradation.effects.optics import Blur, Distortion
from endolens.degradation.effects.sensor import Noise
from endolens.degradation.parameters import EFFECTS, Degradation
from endolens.degradation.recipes import RECIPES, draw, find_recipe
from endolens.media.images import read_image

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def apply_effect(effect, pixels):
    return apply_to_pixels(pixels, Degradation((effect,)))


def make_batch(pixels, count):
    return (torch.tensor(pixels).permute(2, 0, 1) / 255).repeat(count, 1, 1, 1)


@each_recipe
def test_severity_zero_changes_nothing(recipe, tissue):
    images = make_batch(tissue, 4)
    assert torch.equal(apply(images, draw(recipe, 4, make_generator(), severity=0)), images)
    assert np.array_equal(degrade_pixels(tissue, recipe, 0, 1), tissue)


@each_recipe
def test_psnr_falls_with_severity(recipe, tissue):
    def compute_psnr(severity):
        return np.median([cv2.PSNR(tissue, degrade_pixels(tissue, recipe, severity, seed)) for seed in range(7)])

    assert compute_psnr(0.25) > compute_psnr(1) + 2 > compute_psnr(3) + 3


@each_recipe
@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (97, 13), (45, 61)])
def test_any_size_stays_in_range_and_the_input_is_kept(recipe, shape):
    images = torch.rand(8, 3, *shape, generator=make_generator())
    before = images.clone()
    degraded = apply(images, draw(recipe, 8, make_generator(), severity=3))
    assert degraded.shape == images.shape
    assert 0 <= degraded.min() <= degraded.max() <= 1
    assert torch.equal(images, before)


@each_recipe
def test_batched_and_single_results_match(recipe, recording):
    images = make_batch(cv2.resize(recording[0], (100, 64)), 24)
    parameters = draw(recipe, 24, make_generator(), probability=0.8)
    # Rounding can tip one of JPEG's coefficients, so single pixels may differ.
    assert (apply_batched(images, parameters) - apply(images, parameters)).abs().mean((1, 2, 3)).max() < 5e-4


def test_every_effect_runs_without_reading_from_the_device():
    parameters = draw("mixed", 48, make_generator()) + draw("paper-shifted", 12, make_generator())
    assert {type(effect) for sampled in parameters for effect in sampled.effects} == set(EFFECTS.values())
    # A meta tensor holds no values, so any read raises.
    assert apply(torch.empty(60, 3, 48, 64, device="meta"), parameters).is_meta


def test_unselected_images_are_unchanged():
    images = torch.rand(200, 3, 8, 8, generator=make_generator())
    same = (apply(images, draw("fog", 200, make_generator(), probability=0.3)) == images).flatten(1).all(1)
    assert 120 < same.sum() < 160


@each_recipe
def test_parameters_are_seeded_and_replay_from_json(recipe, tissue):
    parameters = draw(recipe, 8, make_generator())
    assert parameters == draw(recipe, 8, make_generator()) != draw(recipe, 8, make_generator(1))
    replayed = [Degradation.from_record(json.loads(json.dumps(each.to_record()))) for each in parameters]
    assert torch.equal(apply(make_batch(tissue, 8), replayed), apply(make_batch(tissue, 8), parameters))


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        ({"effect": "Rain"}, "Unknown effect 'Rain'"),
        ({"effect": "Noise", "sigma": 0.1}, "effects.0.seed"),
        ({"effect": "Noise", "sigma": 0.1, "seed": -1}, "effects.0.seed"),
        ({"effect": "Blur", "motion": math.nan}, "effects.0.motion"),
        ({"effect": "Blur", "motion": 50}, "kernel radius"),
        ({"effect": "Blur", "motoin": 0.1}, "effects.0.motoin"),
        ({"effect": "Blur", "motion": "0.1"}, "effects.0.motion"),
        ({"effect": "LowResolution", "scale": 0}, "effects.0.scale"),
        ({"effect": "DiscFog", "diameter": 0, "opacity": 0.1, "seed": 0}, "effects.0.diameter"),
    ],
)
def test_invalid_record_is_rejected(effect, message):
    with pytest.raises(ValueError, match=message):
        Degradation.from_record({"field_only": True, "effects": [effect]})


def test_invalid_settings_are_rejected():
    with pytest.raises(UsageError, match="Did you mean 'field'"):
        draw("feild", 1, make_generator())
    with pytest.raises(UsageError, match="severity"):
        draw("fog", 1, make_generator(), severity=math.nan)
    with pytest.raises(UsageError, match="odd"):
        find_recipe("paper", (4, 29))


@pytest.mark.parametrize("recipe", ["field", "blur", "fog", "glare"])
def test_margins_and_their_text_are_unchanged(recipe, recording):
    frame, margin = recording
    for seed in range(4):
        degraded = degrade_pixels(frame, recipe, 1, seed)
        assert np.array_equal(degraded[margin], frame[margin])
        assert not np.array_equal(degraded, frame)


def test_fog_covers_the_lumen_and_blur_mixes_in_no_margin(recording):
    frame, margin = recording
    assert degrade_pixels(frame, "fog")[128, 260].min() > 30
    flat = np.where(margin[..., None], 0, (200, 90, 70)).astype(np.uint8)
    blurred = apply_to_pixels(flat, Degradation((Blur(defocus=0.04),), field_only=True))
    assert np.abs(blurred.astype(int) - flat).max() <= 2


def test_field_recipe_degrades_half_of_the_margins():
    assert 70 < sum(sampled.field_only for sampled in draw("field", 200, make_generator())) < 130


def test_only_the_shifted_recipe_shifts_the_image():
    point = torch.zeros(1, 3, 224, 224)
    point[..., 112, 112] = 1

    def get_max_shift(recipe):
        blurs = [sampled.steps[1] for sampled in draw(recipe, 12, make_generator())]
        spreads = torch.cat([Blur.apply(point, [blur])[:, 0] for blur in blurs])
        return max((spreads.sum(axis) @ (torch.arange(224.0) - 112)).abs().max() for axis in (1, 2))

    assert get_max_shift("paper") < 0.02
    assert get_max_shift("paper-shifted") > 3


def test_blurs_agree_with_opencv(tissue):
    assert cv2.PSNR(apply_effect(Blur(motion=8 / 128), tissue), cv2.blur(tissue, (9, 1))) > 55
    assert cv2.PSNR(apply_effect(Blur(softness=2 / 128), tissue), cv2.GaussianBlur(tissue, (0, 0), 2)) > 50


def test_distortion_agrees_with_opencv(tissue):
    camera = np.array([[160, 0, 79.5], [0, 128, 63.5], [0, 0, 1]])
    maps = cv2.initUndistortRectifyMap(camera, np.array([-0.2, -0.2, 0, 0]), None, camera, (160, 128), cv2.CV_32FC1)
    assert cv2.PSNR(apply_effect(Distortion(-0.2), tissue), cv2.remap(tissue, *maps, cv2.INTER_LINEAR)) > 50


@pytest.mark.parametrize("quality", [30, 70])
def test_compression_agrees_with_libjpeg(quality, tissue):
    file = BytesIO()
    Image.fromarray(tissue).save(file, "JPEG", quality=quality)
    real = np.asarray(Image.open(file))
    assert cv2.PSNR(apply_effect(Compression.from_quality(quality), tissue), real) > cv2.PSNR(tissue, real) + 8


def test_paper_glare_is_a_blurred_disc():
    disc = cv2.circle(np.zeros((224, 224), np.float32), (100, 80), 25, 0.85 * 255, -1)
    actual = apply_effect(
        Glare(100.5 / 224, 80.5 / 224, 25 / 224, 11.25 / 224, 0.85), np.zeros((224, 224, 3), np.uint8)
    )
    assert np.abs(actual[..., 0] - cv2.GaussianBlur(disc, (0, 0), 11.25)).max() < 4


def test_haze_and_noise_have_their_stated_strength():
    grey = np.full((64, 64, 3), 100, np.uint8)
    assert (apply_effect(Fog(math.log(2), 0, 0, 200 / 255, 200 / 255, 200 / 255, 0), grey) == 150).all()
    assert apply_effect(Noise(10 / 255, 0), grey).std() == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("recipe", ["blur", "fog"])
def test_effect_is_resolution_independent(recipe, tissue):
    large = cv2.resize(degrade_pixels(cv2.resize(tissue, (640, 512)), recipe), (160, 128), interpolation=cv2.INTER_AREA)
    assert cv2.PSNR(large, degrade_pixels(tissue, recipe)) > 38


@pytest.mark.parametrize(
    ("recipe", "kind", "albumentations_db"), [("paper", "aligned", 18), ("paper-shifted", "shifted", 16.7)]
)
def test_paper_recipe_psnr_matches_albumentations(recipe, kind, albumentations_db, real_data_directory):
    frames = [
        read_image(path) for path in sorted((real_data_directory / "degraded" / kind / "kvasir" / "clean").iterdir())
    ] * 2
    sampled = [sample_degradation(find_recipe(recipe), 1, seed) for seed in range(len(frames))]
    psnr = [cv2.PSNR(frame, apply_to_pixels(frame, each)) for frame, each in zip(frames, sampled, strict=True)]
    assert np.mean(psnr) == pytest.approx(albumentations_db, abs=0.8)  # two standard errors


def test_image_without_field_of_view_is_fully_degraded():
    fluorescence = np.full((64, 64, 3), (10, 160, 20), np.uint8)
    assert degrade_pixels(fluorescence, "fog")[..., 0].min() > 20
