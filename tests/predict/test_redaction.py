"""What `predict` writes shows the scope's image and nothing else."""

import base64
import io
import json
import re

import cv2
import numpy as np
import pytest
from clips import read_csv, read_video, write_video
from layouts import draw_layout
from PIL import Image
from skimage.data import astronaut

from endolens.inference.redaction import redact_image
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import Frame, RgbBuffer
from endolens.media.images import read_image, write_image
from endolens.reports.error_images import render_error_image
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

SIZE = (768, 432)


@pytest.fixture(scope="module")
def tissue(scene):
    return np.ascontiguousarray(scene.polyp[70:440, 270:690])


@pytest.fixture(scope="module")
def layout(tissue):
    return draw_layout(tissue, astronaut(), surround="white", extra="thumbnails", size=SIZE)


@pytest.fixture(scope="module")
def photograph():
    return cv2.resize(astronaut(), SIZE)


def get_outside_mask(layout):
    """Without the image's edge, where codecs leave ringing."""
    return cv2.dilate(layout.scope_mask.view(np.uint8), np.ones((17, 17), np.uint8)) == 0


def assert_is_redacted(pixels, layout):
    assert pixels[get_outside_mask(layout)].max() < 32
    assert np.median(np.abs(pixels.astype(int) - layout.pixels)[layout.scope_mask]) < 8


def read_report(directory):
    page = (directory / "report.html").read_text()
    return page, json.loads(re.search(r'id="data">(.*?)</script>', page, re.S)[1])


def decode_url(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_every_image_of_a_still_is_redacted(run_command_in_process, layout, photograph, tmp_path, capsys):
    write_image(tmp_path / "in/polyp.png", layout.pixels)
    write_image(tmp_path / "in/room.png", photograph)
    output_directory = tmp_path / "out"
    run_command_in_process("predict", tmp_path / "in", "-o", output_directory, "--save", "masks,overlays,restored,coco")
    for name in ("overlays/{}.jpg", "restored/{}.png", "images/{}.png"):
        assert_is_redacted(read_image(output_directory / name.format("polyp")), layout)
    for name in ("overlays/room.jpg", "restored/room.png", "images/room.png", "masks/room.png"):
        assert not read_image(output_directory / name).any()
    assert {row["source"] for row in read_csv(output_directory / "findings.csv")} == {"polyp.png"}
    page, data = read_report(output_directory)
    polyp, room = (still["thumbnail"] for still in data["stills"])
    for view in ("original", "restored"):
        assert decode_url(polyp[view])[:8, :8].max() < 16
        assert not decode_url(room[view]).any()
    for text in (page, capsys.readouterr().out):
        assert re.search(r"1 frame blanked as\sout-of-body.*--no-redact", text)


def test_no_redact_writes_whole_frames(run_command_in_process, layout, photograph, tmp_path):
    for name, pixels in (("polyp", layout.pixels), ("room", photograph)):
        write_image(tmp_path / f"in/{name}.png", pixels)
    run_command_in_process("predict", tmp_path / "in", "-o", tmp_path / "out", "--save", "coco", "--no-redact")
    np.testing.assert_array_equal(read_image(tmp_path / "out/images/polyp.png"), layout.pixels)
    np.testing.assert_array_equal(read_image(tmp_path / "out/images/room.png"), photograph)
    page = read_report(tmp_path / "out")[0]
    assert "can show patient details" in page
    assert "redacted automatically" not in page


def test_every_image_of_a_video_is_redacted(run_command_in_process, layout, photograph, tmp_path):
    write_video(tmp_path / "a.mp4", [photograph] * 15 + [layout.pixels] * 14 + [photograph] * 3)
    output_directory = tmp_path / "out"
    run_command_in_process("predict", tmp_path / "a.mp4", "-o", output_directory, "--save", "overlays,restored,coco")
    for name in ("overlays/a.mp4", "restored/a.mp4"):
        frames = [pixels for pixels, _ in read_video(output_directory / name)]
        assert [index for index, pixels in enumerate(frames) if pixels.max() > 8] == list(range(19, 27))
        assert_is_redacted(frames[22], layout)
    (coco_path,) = (output_directory / "images/a").iterdir()
    assert_is_redacted(read_image(coco_path), layout)
    assert {int(row["frame"]) for row in read_csv(output_directory / "findings.csv")} == set(range(19, 27))
    page, data = read_report(output_directory)
    assert "24 frames blanked" in page
    assert data["videos"][0]["tracks"]
    assert data["videos"][0]["poor_stretches"] == [[0, 0.76, "out-of-body"]]


def test_summary_counts_each_blanked_frame_once(predictor, layout, photograph, tmp_path):
    for name, pixels in (("polyp", layout.pixels), ("room1", photograph), ("room2", photograph)):
        write_image(tmp_path / f"in/{name}.png", pixels)
    write_video(tmp_path / "in/a.mp4", [photograph] * 4 + [layout.pixels] * 8)
    settings, output_directory = BatchSettings(save=("overlays",)), tmp_path / "out"
    summary = run_batch(predictor, [tmp_path / "in"], output_directory, settings)
    black_frame_count = sum(pixels.max() <= 8 for pixels, _ in read_video(output_directory / "overlays/a.mp4"))
    assert 4 < black_frame_count < 12  # the out-of-body frames and those just after them
    assert (summary.blanked_frame_count, summary.frame_count) == (black_frame_count + 2, 15)
    resumed = run_batch(predictor, [tmp_path / "in"], output_directory, settings, resume=True)
    assert (resumed.skipped_count, resumed.blanked_frame_count) == (4, black_frame_count + 2)


def test_python_arrays_are_not_redacted(predictor, layout, photograph):
    for pixels in (layout.pixels, photograph):
        np.testing.assert_array_equal(predictor(pixels).image, pixels)


def test_redaction_does_not_depend_on_the_crop(predictor, layout, photograph):
    redacting = predictor.copy_with_redaction()
    redacting.crop = False
    assert_is_redacted(redacting(layout.pixels).overlay, layout)
    assert redacting(photograph).is_blanked


def test_image_without_a_result_is_redacted(layout, photograph):
    assert_is_redacted(redact_image(layout.pixels), layout)
    assert not redact_image(photograph).any()
    mask = np.zeros(photograph.shape[:2], bool)
    for redact in (True, False):
        assert (
            np.asarray(Image.open(io.BytesIO(render_error_image(photograph, mask, mask, redact=redact)))).any()
            != redact
        )


def test_single_out_of_body_frame_does_not_blank_its_neighbours(predictor, layout, photograph):
    frames = [Frame(RgbBuffer(photograph if index == 2 else layout.pixels), index, index / 25) for index in range(5)]
    results = predictor.copy_with_redaction().stream_frames(frames, Tracker(), restore=False, every=1)
    assert [result.is_blanked for result in results] == [False, False, True, False, False]


def test_area_is_stable_while_the_lumen_moves(predictor, tissue):
    frames = []
    for x in (None, 60, 210, 360):
        shaded = tissue if x is None else cv2.circle(tissue.copy(), (x, 0), 110, (0, 0, 0), -1)
        frames.append(draw_layout(cv2.blur(shaded, (9, 9)), tissue, size=SIZE, seed=2).pixels)
    redacting = predictor.copy_with_redaction()
    assert len({redacting(frame, restore=False).visible_area.box for frame in frames}) > 1
    assert len({result.visible_area for result in redacting.stream(frames, restore=False)}) == 1


def test_area_follows_a_change_of_layout_without_a_leak(predictor, tissue, layout):
    full_screen = cv2.resize(tissue, SIZE)
    frames = [full_screen, layout.pixels, *[full_screen] * 4]
    results = list(predictor.copy_with_redaction().stream(frames, restore=False, rate=5))
    np.testing.assert_array_equal(results[0].image, full_screen)
    assert_is_redacted(results[1].image, layout)
    assert results[2].visible_area is results[1].visible_area
    np.testing.assert_array_equal(results[-1].image, full_screen)


@pytest.mark.parametrize("first_index", [4, 5, 7, 9])
def test_inset_is_hidden_from_the_frame_on_which_it_appears(predictor, tissue, first_index):
    plain = draw_layout(tissue, tissue, size=SIZE).pixels
    with_inset = plain.copy()
    with_inset[250:340, 560:680] = cv2.resize(astronaut(), (120, 90))
    frames = [Frame(RgbBuffer(plain if i < first_index else with_inset), i, i / 25) for i in range(11)]
    results = predictor.copy_with_redaction().stream_frames(frames, Tracker(), restore=False, every=1)
    assert [result.frame for result in results if result.image[250:340, 560:680].any()] == list(range(first_index))
