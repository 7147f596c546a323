"""samples.jpg must be safe to share."""

import numpy as np
import pytest

from endolens.media.images import read_image, write_image
from endolens.training.reporting.figures import TILE_SIZE

OPTIONS = "--model", "lite", "--from-scratch", "--size", 128, "--batch-size", 2, "--steps", 1, "--validation-share", 0
PANEL_COLUMNS = slice(0, TILE_SIZE // 5)
IMAGE_ROWS = slice(24, TILE_SIZE)  # below the caption


@pytest.mark.parametrize(("option", "is_panel_visible"), [((), False), (("--no-redact",), True)])
def test_the_patient_panel_is_black_unless_no_redact(run_command_in_process, scene, tmp_path, option, is_panel_visible):
    """With no crop, as in the papers' presets, the panel is part of the network's input."""
    for name in ("a.png", "b.png"):
        write_image(tmp_path / "data/images" / name, scene.polyp)
        write_image(tmp_path / "data/masks" / name, scene.mask)
    run_command_in_process(
        "train", tmp_path / "data", "-o", tmp_path / "run", *OPTIONS, "--set", "data.crop=false", *option
    )
    tile = read_image(tmp_path / "run/samples.jpg")[IMAGE_ROWS, :TILE_SIZE]
    assert (np.percentile(tile[:, PANEL_COLUMNS], 99.5) > 30) == is_panel_visible
    assert tile[:, TILE_SIZE // 2 :, 0].mean() > 50
