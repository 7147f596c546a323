"""Segmentation and restoration metrics as pure functions of arrays, shared by training and evaluation."""

from endolens.metrics.counts import FALSE_ALARM_AREA_FRACTION, ConfusionCounts, compute_dice, is_false_alarm
from endolens.metrics.restoration import convert_mse_to_psnr

__all__ = ["FALSE_ALARM_AREA_FRACTION", "ConfusionCounts", "compute_dice", "convert_mse_to_psnr", "is_false_alarm"]
