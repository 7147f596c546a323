import re
import time

import pytest
from clips import write_video

from endolens.media.images import write_image
from endolens.workflows.benchmark import measurements, run
from endolens.workflows.benchmark.measurements import Timing


def test_latency_is_the_median_and_95th_percentile_after_a_warm_up(monkeypatch):
    clock, durations_s = [0.0], iter([9, 0.01, 0.01, 0.02, 0.01, 0.11])
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    assert measurements.measure_latency(lambda: clock.append(next(durations_s)), 0) == pytest.approx((10, 92))


def test_throughput_is_the_mean_time_per_call(monkeypatch):
    clock = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    assert measurements.measure_throughput(lambda: clock.append(0.004), 9, 2) == (pytest.approx(4), None)
    assert len(clock) == 9


def test_row_has_the_frame_rate_and_speed_ratios():
    expected = ["a", "20.00", "25.00", "50.0", "5.0", "25%", "300"]
    assert run.format_row("a", Timing(20, 25), 100, 5, 300).split() == expected
    assert run.format_row("a", Timing(20)).split() == ["a", "50.0"]


def test_benchmark_measures_the_model_and_predict_jobs(run_command_in_process, capsys, monkeypatch, tmp_path, scene):
    """On small inputs. The manual's slow tests run it on the synthetic ones."""

    def run_isolated(function, *arguments):  # one subprocess covers the isolation
        is_job = function is measurements.measure_job
        return (function(*arguments), 1) if is_job else measurements.run_isolated(function, *arguments)

    monkeypatch.setattr(run, "run_isolated", run_isolated)
    monkeypatch.setattr("endolens.workflows.benchmark.inputs.has_extra", lambda _: False)
    write_image(tmp_path / "JPEGs/a.jpg", scene.polyp)
    inputs = "--video", write_video(tmp_path / "a.mp4", [scene.polyp] * 2), "--images", tmp_path / "JPEGs"
    run_command_in_process("benchmark", "--seconds", "0.05", "--no-baseline", *inputs)
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"lite, ONNX Runtime: \d\.\d\d M parameters, \d\.\d\d GMAC", lines[2])
    rows = {line[:44].strip(): line[44:].split() for line in lines}
    median_ms, p95_ms, frame_rate = map(float, rows["network"][:3])
    assert median_ms <= p95_ms and frame_rate == pytest.approx(1000 / median_ms, abs=0.2)
    assert "network, mask only" in rows
    for label in ("a.mp4, --save none", "JPEGs, --save masks"):
        network_rate, (job_rate, percentage, _) = float(rows["network, best throughput"][0]), rows[label]
        assert float(percentage[:-1]) == pytest.approx(100 * float(job_rate) / network_rate, abs=3)
    assert float(rows["one image, whole process"][0]) > float(rows["--help, whole process"][0])
