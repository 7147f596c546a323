"""The papers' ablations, as short runs of equal length: run.py DATA OUTPUT [ROW...]

DATA holds train/, test/ and degraded/. Without a ROW, all are run. Results that are already in OUTPUT are reused.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

FIXED = ["loss.locos=fixed"]
NO_DSA = [*FIXED, "network.dsa_step1=false", "network.dsa_final=false"]
PFNET_PARTS = ("nfam", "blam", "aiem", "ffm", "nfam_attention", "aiem_attention", "ffm_attention")
ROWS = {
    "endocaver-full": [],
    "endocaver-second-seed": ["seed=1"],
    "endocaver-no-locos": FIXED,
    "endocaver-no-dsa": NO_DSA,
    "endocaver-no-gam": [*NO_DSA, "network.gam=false"],
    "endocaver-no-deblurring": ["network.deblurring=false"],
    "endocaver-restorer": ["loss.locos=off", "loss.mask_weight=0"],
    "endocaver-clean-only": ["network.deblurring=false", "degradation.probability=0"],
    "pfnet-full": [],
    "pfnet-second-seed": ["seed=1"],
    **{f"pfnet-no-{part.replace('_', '-')}": [f"network.{part}=false"] for part in PFNET_PARTS},
    **{f"pfnet-fusion-{code}": [f"network.fusion_weights=[{','.join(code)}]"] for code in ("211", "121", "112")},
    **{f"pfnet-heads-{heads}": [f"network.heads={heads}"] for heads in (1, 2, 3, 5, 6)},
}
CASCADE = "endocaver-cascade"
"""The restorer's outputs, segmented by the network that was trained on clean frames only."""
STANDARD_TESTS = ("kvasir", "clinicdb", "colondb", "etis", "cvc300")


def run_endolens(*arguments: object) -> None:
    """Run a command, with its output on standard error."""
    subprocess.run([sys.executable, "-m", "endolens", *map(str, arguments)], check=True, stdout=sys.stderr)


@dataclass
class AblationStudy:
    data: Path
    output: Path
    train_options: list[str]

    def train_row(self, row: str) -> Path:
        """Train or resume `row`, and return its run directory."""
        model, run = row.split("-")[0], self.output / row / "run"
        if not (run / "history.csv").exists():
            names = ("kvasir",) if model == "endocaver" else ("kvasir", "clinicdb")
            options = ["--model", model, "--config", Path(__file__).with_name(f"{model}.toml"), "--resume", "-o", run]
            options += [*(f"--set={setting}" for setting in ROWS[row]), *self.train_options]
            run_endolens("train", *(self.data / "train" / name for name in names), *options)
        return run

    def score_row(self, row: str) -> dict[str, dict]:
        """Return the metrics of `row` for each test set."""
        run, scores = self.train_row("endocaver-clean-only" if row == CASCADE else row), self.output / row / "scores"
        if not (scores / "summary.json").exists():
            options = ["--model", run, "--min-confidence", 0, "--device", "cpu", "-o", scores, "--overwrite"]
            run_endolens("evaluate", *self._prepare_test_sets(row), *options)
        return json.loads((scores / "summary.json").read_text())["datasets"]

    def _prepare_test_sets(self, row: str) -> list[Path]:
        if row.startswith("pfnet"):
            return [self.data / "test" / name for name in STANDARD_TESTS]
        degraded = self.data / "degraded" / "aligned" / "kvasir"
        if row != CASCADE:
            return [degraded]
        predictions, restored = self.output / row / "restoring", self.output / row / "kvasir"
        options = ["--model", self.train_row("endocaver-restorer"), "--save", "restored", "--device", "cpu"]
        run_endolens("predict", degraded / "images", "-o", predictions, "--overwrite", *options)
        for source, name in ((predictions / "restored", "images"), (degraded / "masks", "masks")):
            shutil.copytree(source, restored / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return [restored]


def format_row(row: str, datasets: dict[str, dict]) -> str:
    """Return the mean Dice over `datasets`, and the PSNR of each that has one."""
    dice = mean(scores["dice"] for scores in datasets.values())
    psnr = "".join(f"  {scores['psnr']:.2f} dB" for scores in datasets.values() if scores["psnr"])
    return f"{row:28}Dice {dice:.3f}{psnr}"


if __name__ == "__main__":
    all_rows = [*ROWS, CASCADE]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any --option=value goes to `endolens train`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=all_rows, help=", ".join(all_rows))
    arguments, train_options = parser.parse_known_args()
    if unknown_rows := set(arguments.rows) - set(all_rows):
        parser.error(f"unknown rows: {', '.join(sorted(unknown_rows))}")
    study = AblationStudy(arguments.data, arguments.output, train_options)
    for row in arguments.rows:
        print(format_row(row, study.score_row(row)), flush=True)
