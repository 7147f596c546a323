import http.client
import os
import subprocess
import sys
from contextlib import closing

import httpx


def test_starting_a_server_deletes_uploads_of_killed_servers_only(start_server, temp_directory, wait_until):
    command = [sys.executable, "-m", "endolens", "serve", "--port", "0"]
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.mp4"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=edge", "Content-Length": "1000000"}
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(temp_directory)}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = httpx.URL(server.stdout.readline().split()[1])
            with closing(http.client.HTTPConnection(url.host, url.port, timeout=60)) as connection:
                connection.request("POST", "/api/predict", head + bytes(100_000), headers)
                wait_until(lambda: list(temp_directory.rglob("a.mp4")))
                start_server()
                server.kill()
                server.wait()
        finally:
            server.kill()
    assert list(temp_directory.rglob("a.mp4"))
    start_server()
    assert not list(temp_directory.iterdir())
