"""The HTTP API under load, from sixteen clients with an image each: http_api.py DIRECTORY [SECONDS]. Linux only."""

import http.client
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

import endolens
from endolens.media.directories import list_image_files

CLIENT_COUNT = 16


def read_memory_mb(pid: int, key: str = "VmRSS") -> float:
    """Return the resident memory of process `pid`, or its peak with `key="VmHWM"`."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) / 1024


@contextmanager
def run_server() -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "endolens", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield urlsplit(process.stdout.readline().split()[1]).netloc, process.pid
        finally:
            process.send_signal(signal.SIGINT)


def post_file(client: http.client.HTTPConnection, path: Path, query: str = "") -> tuple[int, bytes]:
    head = f'--edge0f1e2d\r\nContent-Disposition: form-data; name="file"; filename="{path.name}"\r\n\r\n'
    body = head.encode() + path.read_bytes() + b"\r\n--edge0f1e2d--\r\n"
    client.request("POST", f"/api/predict{query}", body, {"Content-Type": "multipart/form-data; boundary=edge0f1e2d"})
    response = client.getresponse()
    return response.status, response.read()


def run_load_test(directory: str, seconds: str = "60") -> None:
    predictor, paths = endolens.load(), list_image_files(Path(directory))[:CLIENT_COUNT]
    expected = {path: [list(each.box) for each in predictor(path, restore=False).findings] for path in paths}
    with run_server() as (address, pid), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        end = time.monotonic() + float(seconds)

        def send_requests(path: Path) -> list[tuple[str, float]]:
            client, outcomes = http.client.HTTPConnection(address), []
            while (start := time.monotonic()) < end:
                status, body = post_file(client, path)
                response_body, outcome = json.loads(body), "incorrect"
                if status == 200 and response_body["source"] == path.name:
                    boxes = [[each[edge] for edge in ("x0", "y0", "x1", "y1")] for each in response_body["findings"]]
                    outcome = "correct" if boxes == expected[path] else "incorrect"
                elif status == 503 and "busy" in response_body["detail"]:
                    outcome = "busy"
                outcomes.append((outcome, time.monotonic() - start))
                time.sleep(
                    0.1 if outcome == "busy" else 0
                )  # sooner than Retry-After asks, to keep the server saturated
            return outcomes

        futures, memory = [pool.submit(send_requests, path) for path in paths], []
        for _ in range(6):
            time.sleep(float(seconds) / 6)
            memory.append(round(read_memory_mb(pid)))
        clients = [future.result() for future in futures]
    for kind in ("correct", "busy", "incorrect"):
        times = [1000 * duration_s for client in clients for outcome, duration_s in client if outcome == kind]
        print(f"{kind}: {len(times)}", f"(95th percentile {np.percentile(times, 95):.0f} ms)" if times else "")
    print(
        "fewest correct responses to one client:",
        min(sum(outcome == "correct" for outcome, _ in client) for client in clients),
    )
    print("server memory at each sixth of the run, MB:", *memory)


if __name__ == "__main__":
    run_load_test(*sys.argv[1:])
