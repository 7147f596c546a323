"""Errors before and after reviewing and fine-tuning: review_loop.py REVIEWED TEST OUTPUT [TRAIN_OPTION...].

REVIEWED and TEST are datasets of different procedures from one hospital. The masks of REVIEWED stand in for a reader's
corrections. The steps are those of docs/tutorials/review-and-retrain.md.
"""

import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np

import endolens
from endolens.datasets import open_dataset
from endolens.server import AccessPolicy, create_app, run_server
from endolens.workflows.review import open_study


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "endolens", *map(str, arguments)], check=True)


def submit_masks(dataset_directory: Path, results: Path, workspace: Path) -> None:
    samples = {sample.name: sample for sample in open_dataset(dataset_directory).samples}
    predictor, access = endolens.load(), AccessPolicy()
    with open_study(predictor, workspace) as study:
        study.add_inputs([results, dataset_directory / "images"])
        study.wait_until_idle()
        with run_server(create_app(predictor, access, study=study), access, 0) as url:
            client = httpx.Client(base_url=f"{url}api/workspace", timeout=60, trust_env=False)
            for source in client.get(url + "api/workspace").json()["sources"]:
                mask = samples[source["name"].rpartition(".")[0]].read_mask()
                changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
                counts = np.diff([0, *changes, mask.size]).tolist()
                regions = [{"class_index": 0, "box": [0, 0, *mask.shape[::-1]], "counts": counts}] * bool(mask.any())
                revision = client.get(f"sources/{source['id']}").json()["revision"]
                edit = {"action": "set_outlines", "frame": 0, "regions": regions, "revision": revision}
                client.post(f"sources/{source['id']}/edits", json=edit).raise_for_status()


reviewed, test, output = map(Path, sys.argv[1:4])
run_command("predict", reviewed / "images", "-o", output / "results")
submit_masks(reviewed, output / "results", output / "study")
run_command("train", output / "study", "-o", output / "run", "--init", "lite", *sys.argv[4:])
for name, model in (("before", "lite"), ("after", output / "run")):
    run_command("evaluate", test, "-o", output / name, "--model", model)
run_command("compare", output / "before", output / "after", "-o", output / "comparison")
