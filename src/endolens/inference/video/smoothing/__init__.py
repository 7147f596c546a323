"""Causal, motion-compensated smoothing of a video's outlines and restoration."""

from endolens.inference.video.smoothing.smoother import Smoother

__all__ = ["Smoother"]
