"""Evaluators, protocols and statistics. `score`, `psnr` and `ssim` take arrays; `evaluate` takes a dataset."""

from endolens.evaluation.evaluator import Evaluation, evaluate
from endolens.evaluation.protocols import score
from endolens.metrics.restoration import psnr, ssim

__all__ = ["Evaluation", "evaluate", "psnr", "score", "ssim"]
