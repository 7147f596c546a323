"""`predict --ray`, on a cluster bound to loopback."""

import glob
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from clips import read_csv, write_video
from color_model import BLUE, GREEN, draw_discs, save_color_model

from endolens.core.errors import UsageError
from endolens.media.images import write_image
from endolens.workflows.predict.checkpoint import CHECKPOINTS_DIRECTORY
from endolens.workflows.predict.cluster import run_on_cluster
from endolens.workflows.predict.journal import JOURNAL_FILENAME
from endolens.workflows.predict.processing import InputProcessor
from endolens.workflows.predict.settings import BatchSettings
from endolens.workflows.predict.video import SEGMENT_FRAME_COUNT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds its workers through /proc")

HEAD = """
import sys, ray
cluster = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""

POISON_HOOK = """
import os, sys
def kill_on_poison(event, arguments):
    if event == "open" and "poison" in str(arguments[0]):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_on_poison)
"""


@pytest.fixture
def cluster_address(monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # a short path, since it holds Unix sockets
        # Without this file, Ray's head asks cloud metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for loopback only, on any system
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # Only the cluster's processes load this hook, so the driver survives the input that kills a worker.
        Path(home, "sitecustomize.py").write_text(POISON_HOOK)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([home, os.environ.get("PYTHONPATH", home)])}
        with subprocess.Popen([sys.executable, "-c", HEAD, home], text=True, env=environment, **pipes) as head:
            cluster_address = head.stdout.readline().strip()
            assert cluster_address.startswith("127.0.0.1:")
            yield cluster_address


def find_segment_writer(output_directory, segment_index):
    """Return the PID of the process that has a file of that video segment open, or None."""
    for link in glob.glob("/proc/[0-9]*/fd/*"):  # noqa: PTH207 - Path.glob fails when a process ends meanwhile
        with suppress(OSError):
            if Path(link).readlink().match(f"{output_directory}/{CHECKPOINTS_DIRECTORY}/*/{segment_index}/*"):
                return int(link.split("/")[2])
    return None


def test_local_address_is_rejected(predictor, tmp_path):
    with pytest.raises(UsageError, match="running cluster"):
        list(run_on_cluster("local", "cpu", InputProcessor(predictor, tmp_path, BatchSettings()), []))


def test_cluster_matches_a_local_run_though_a_worker_is_killed(run_command, cluster_address, tmp_path, scene):
    for index in range(40):
        write_image(tmp_path / f"in/{index}.jpg", scene.polyp[::2, ::2] if index % 3 else scene.empty[::2, ::2])
    write_video(tmp_path / "in/clip.mp4", [scene.polyp] * 2 * SEGMENT_FRAME_COUNT)
    arguments = ["predict", "in", "--save", "masks,overlays", "-o"]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_command, *arguments, "cluster", "--ray", cluster_address, cwd=tmp_path, timeout=300)
        while not (worker := find_segment_writer(tmp_path / "cluster", 1)):
            assert not future.done(), future.result()
            time.sleep(0.05)
        os.kill(worker, signal.SIGKILL)
        future.result()
    run_command(*arguments, "local", cwd=tmp_path)

    def read_files(directory):
        files = (path for path in directory.rglob("*") if path.is_file() and ".endolens-" not in str(path))
        return {path.relative_to(directory): path.read_bytes() for path in files}

    assert read_files(tmp_path / "cluster") == read_files(tmp_path / "local")
    lines = [json.loads(line) for line in (tmp_path / "cluster" / JOURNAL_FILENAME).read_text().splitlines()]
    assert len([line for line in lines if "record" in line]) == 41
    assert (
        "41 inputs already done"
        in run_command(*arguments, "cluster", "--ray", cluster_address, "--resume", cwd=tmp_path).stdout
    )
    run_command(*arguments, "cluster", "--every", 100, "--overwrite", cwd=tmp_path)  # needs the workers' checksums


def test_input_that_kills_its_worker_does_not_fail_the_others(run_command, cluster_address, tmp_path, scene):
    for name in ("a.png", "poison.png", "z.png"):
        write_image(tmp_path / "in" / name, scene.polyp)
    process = run_command(
        "predict", "in", "-o", "out", "--ray", cluster_address, expected_status=1, cwd=tmp_path, timeout=300
    )
    assert "poison.png: its worker process died on each of 3 attempts" in process.stderr
    assert [row["source"] for row in read_csv(tmp_path / "out/findings.csv")] == ["a.png", "z.png"]
    assert sorted(path.name for path in (tmp_path / "out/masks").iterdir()) == ["a.png", "z.png"]


def test_workers_use_the_operating_point_of_each_class(run_command, cluster_address, tmp_path, scene):
    model = save_color_model(tmp_path / "model.onnx", min_confidences=(0.9999999, 0.9, 0.9))
    write_image(tmp_path / "a.png", draw_discs(scene.empty, ((400, 180), 45, GREEN), ((580, 300), 28, BLUE)))
    arguments = ["predict", "a.png", "--model", model, "--threshold", 0.99, "-o"]
    run_command(*arguments, "cluster", "--ray", cluster_address, cwd=tmp_path, timeout=300)
    run_command(*arguments, "local", cwd=tmp_path)
    (row,) = read_csv(tmp_path / "cluster/findings.csv")
    assert "blue" in row["class"] and [row] == read_csv(tmp_path / "local/findings.csv")
