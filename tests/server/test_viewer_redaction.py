import base64
import io
import zipfile

import numpy as np
import pytest
from PIL import Image
from skimage.data import astronaut

from endolens.media.images import write_image

TEXT_PANEL = np.s_[:, :128]


@pytest.fixture
def photograph(tmp_path):
    write_image(path := tmp_path / "room.png", astronaut())
    return path


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("redact", [True, False])
def test_api_images_follow_redact_setting(start_server, still, photograph, redact):
    client = start_server(redact=redact)
    files = [("file", (path.name, path.read_bytes())) for path in (still, photograph)]
    with zipfile.ZipFile(io.BytesIO(client.post("/api/results", files=files).content)) as archive:
        for name in ("overlays/{}.jpg", "restored/{}.png"):
            assert (decode_image(archive.read(name.format("polyp")))[TEXT_PANEL].max() == 0) == redact
            assert (decode_image(archive.read(name.format("room"))).max() == 0) == redact
    body = client.post("/api/predict?include=overlay", files=files[1:]).json()
    assert body["blanked_frame_count"] == redact
    assert (decode_image(base64.b64decode(body["overlay"])).max() == 0) == redact


def test_page_reports_blanked_frame(start_server, open_page, photograph):
    page = open_page(start_server().base_url)
    page.set_input_files("#picker", photograph)
    page.wait_for_selector("#quality:has-text('--no-redact')")
    page.wait_for_selector("#files li:has-text('blanked')")
