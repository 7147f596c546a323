import http.client
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from endolens.media.images import encode_image

END = b"\r\n--edge--\r\n"


def start_upload(url, name="a.png", size=10**5, content=b"x", route="predict"):
    """Send the headers and the start of the body of a request."""
    head = f'--edge\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'.encode()
    connection = http.client.HTTPConnection(url.host, url.port, timeout=60)
    headers = {"Content-Type": "multipart/form-data; boundary=edge", "Content-Length": str(len(head) + size)}
    connection.request("POST", f"/api/{route}", head + content, headers)
    return closing(connection)


def list_files(directory):
    return [name for _, _, names in os.walk(directory) for name in names]


def test_oversized_content_length_is_rejected(start_server, temp_directory):
    with start_upload(start_server(upload_mb=1).base_url, size=10**6) as connection:
        response = connection.getresponse()
        assert response.status == 413 and b"1 MB" in response.read() and not any(temp_directory.iterdir())


def test_oversized_chunked_body_is_rejected(start_server):
    url = start_server(upload_mb=1).base_url
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=60)) as connection:
        chunk = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(10**6)
        headers = {"Content-Type": "multipart/form-data; boundary=edge", "Transfer-Encoding": "chunked"}
        connection.request("POST", "/api/predict", b"%x\r\n%s\r\n" % (len(chunk), chunk), headers)  # no last chunk
        assert connection.getresponse().status == 413


def test_request_limit_rejects_before_body_and_recovers(start_server, temp_directory, wait_until, still):
    client = start_server(requests=1)
    with start_upload(client.base_url):
        wait_until(lambda: list_files(temp_directory))
        with start_upload(client.base_url) as second:
            response = second.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1") and b"busy" in response.read()
        assert client.get("/api/health").json()["active"] == 1
    wait_until(lambda: not client.get("/api/health").json()["active"])
    assert not list_files(temp_directory)
    assert client.post("/api/predict", files={"file": still.read_bytes()}).status_code == 200


def test_video_limit_rejects_before_body_and_admits_stills(start_server, temp_directory, wait_until, still):
    client = start_server(videos=1)
    with start_upload(client.base_url, "a.mp4"):
        wait_until(lambda: list_files(temp_directory))
        with start_upload(client.base_url, "b.mp4") as second:
            assert second.getresponse().status == 503
        assert client.post("/api/predict", files={"file": still.read_bytes()}).status_code == 200


def test_stalled_upload_times_out(start_server):
    with start_upload(start_server(stall_s=0.1).base_url) as connection:
        assert connection.getresponse().status == 408


@pytest.mark.parametrize("route", ["predict", "results"])
def test_client_disconnect_cancels_job(start_server, predictor, video, temp_directory, wait_until, monkeypatch, route):
    calls, run, disconnected = [], predictor.runtime.run, threading.Event()

    def run_blocking(view, **options):
        calls.append(view)
        disconnected.wait(60)
        return run(view, **options)

    monkeypatch.setattr(predictor.runtime, "run", run_blocking)
    client, content = start_server(), video.read_bytes() + END
    with start_upload(client.base_url, "a.mp4", len(content), content, route):
        wait_until(lambda: calls)
    assert [client.get("/api/health").json()["active"] for _ in range(2)] == [1, 1]
    disconnected.set()
    wait_until(lambda: not client.get("/api/health").json()["active"])
    assert len(calls) < 8 and not list_files(temp_directory)


def test_concurrent_clients_get_own_results_or_503(start_server, predictor, frames):
    client, images = start_server(), [frames[-1][:, : 600 - 4 * index] for index in range(16)]

    def post_image(index):
        return client.post("/api/predict", files={"file": (f"{index}.bmp", encode_image(images[index], ".bmp"))})

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(post_image, range(16)))
    assert {response.status_code for response in responses} <= {200, 503}
    bodies = {index: response.json() for index, response in enumerate(responses) if response.status_code == 200}
    assert len(bodies) >= 8
    for index, body in bodies.items():
        areas = [round(each.area_fraction, 6) for each in predictor(images[index], restore=False).findings]
        assert (body["source"], body["width"]) == (f"{index}.bmp", 600 - 4 * index)
        assert [finding["area_fraction"] for finding in body["findings"]] == areas


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_deletes_uploads(temp_directory, video, wait_until, stop):
    command = [sys.executable, "-m", "endolens", "serve", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temp_directory)}, **pipes) as server:
        try:
            url, content = httpx.URL(server.stdout.readline().split()[1]), video.read_bytes() + END
            with start_upload(url), start_upload(url, "b.mp4", len(content), content, "results") as connection:
                wait_until(lambda: "a.png" in list_files(temp_directory))
                wait_until(
                    lambda: "b.mp4" in list_files(temp_directory) or select.select([connection.sock], [], [], 0)[0]
                )
                server.send_signal(stop)
                assert server.communicate(timeout=60)[1] == "Press Ctrl-C to stop.\n"
        finally:
            server.kill()
    assert url.host == "127.0.0.1" and server.returncode == 0 and not list(temp_directory.glob("endolens-*"))


def test_port_in_use_error_names_option(start_server, run_command):
    assert "--port" in run_command("serve", "--port", start_server().base_url.port, expected_status=1).stderr
