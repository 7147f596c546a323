"""A model with three overlapping classes, through the HTTP API and both pages."""

import base64
import io
import json
import time

import numpy as np
import pytest
from browser import click_download, download_mask, drag_mouse, upload_file
from PIL import Image

import endolens
from endolens.media.buffers import RgbBuffer
from endolens.media.video.capture import CapturedFrame
from endolens.modelfile import ClassSpec
from endolens.results.overlay import get_class_color

pytestmark = pytest.mark.extras

CLASSES = (
    ClassSpec(name="absent", threshold=0.5, min_confidence=0.5),
    ClassSpec(name='core, "inner"', threshold=0.9, min_confidence=0.5),
    ClassSpec(name="<b>胃/margin", threshold=0.2, min_confidence=0.5),
)
NAMES = [spec.name for spec in CLASSES]


@pytest.fixture(scope="module")
def class_predictor(tmp_path_factory):
    """The bundled network with three outputs: class 0 finds nothing, and class 1 lies inside class 2."""
    import torch

    from endolens.models import build, describe, load_network, save_network

    source, info = load_network("lite")
    network = build("lite", info.options | {"presence_width": 0}, len(CLASSES)).eval()
    network.load_initial_weights(source)
    network.mask.logits.bias.data += torch.tensor([-100, 0, 1])
    path = tmp_path_factory.mktemp("classes") / "model.safetensors"
    save_network(path, network, describe("lite", network, info.input_size, classes=CLASSES, training=info.training))
    return endolens.load(path, threads=1)


@pytest.fixture
def client(start_server, class_predictor):
    return start_server(predictor=class_predictor)


def assert_palette_mask(file, result):
    image = Image.open(file)
    assert image.mode == "P" and json.loads(image.info["classes"]) == NAMES
    assert image.getpalette()[:12] == [0, 0, 0, *(value for index in range(3) for value in get_class_color(index))]
    assert set(np.unique(image)) == {0, 2, 3}
    assert np.count_nonzero(image != result.class_map) <= 2  # a pixel can lie on a threshold to 7 digits


def test_health_lists_classes(client):
    model = client.get("/api/health").json()["model"]
    assert (model["threshold"], model["min_confidence"]) == (None, 0.5)
    assert model["classes"][1] == CLASSES[1].model_dump() | {"color": list(get_class_color(1))}


def test_still_response_has_classes_and_palette_mask(client, class_predictor, still):
    body = client.post("/api/predict?include=mask", files={"file": still.read_bytes()}).json()
    result = class_predictor(still)
    assert [finding["class"] for finding in body["findings"]] == [finding.class_name for finding in result.findings]
    assert_palette_mask(io.BytesIO(base64.b64decode(body["mask"])), result)


def test_video_response_has_a_track_per_class(client, video):
    body = client.post("/api/predict", files={"file": (video.name, video.read_bytes())}).json()
    track_classes = {track["track"]: track["class"] for track in body["tracks"]}
    assert set(track_classes.values()) == set(NAMES[1:])
    assert all(finding["class"] == track_classes[finding["track"]] for finding in body["findings"] if finding["track"])


def test_viewer_shows_thresholds_and_edits_each_class(client, open_page, class_predictor, still):
    page, result = open_page(client.base_url), class_predictor(still)
    upload_file(page, still)
    assert page.locator("#legend .class-name").all_inner_texts() == NAMES
    for threshold, label in ((0.6, "0.60"), (None, "per class")):
        page.fill("#threshold", str(threshold)) if threshold else page.click("#reset-threshold")
        assert page.inner_text("#threshold-value") == label
        assert page.locator("#legend small").all_inner_texts() == [f"{threshold or c.threshold:.2f}" for c in CLASSES]
    colors = page.locator("#tracks .tag").evaluate_all("tags => tags.map(tag => getComputedStyle(tag).color)")
    assert colors == [f"rgb{tuple(get_class_color(finding.class_index))}" for finding in result.findings]
    assert_palette_mask(click_download(page, "#mask").path(), result)

    page.select_option("#draw-class", index=0)
    page.click("#tools [value=brush]")
    drag_mouse(page, result.field, (300, 100))
    assert download_mask(page)[100, 300] == 1
    page.select_option("#track-class", index=2)
    assert download_mask(page)[100, 300] == 3


def test_live_page_shows_each_class(run_live_server, open_page, class_predictor, frames):
    def connect():
        while True:
            time.sleep(0.1)
            yield CapturedFrame(RgbBuffer(frames[-1]), time.monotonic())

    with run_live_server(class_predictor, connect, persistence_s=0) as url:
        page = open_page(url)
        page.wait_for_selector("#findings li")
        assert set(page.locator("#findings .class-name").all_inner_texts()) == set(NAMES[1:])
        assert page.locator("#legend .class-name").all_inner_texts() == NAMES
