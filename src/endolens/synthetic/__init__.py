"""A rendered colonoscopy clip with ground truth, for the demo, the benchmarks and the tests."""

from endolens.synthetic.clip import FRAME_COUNT, FRAME_RATE, SyntheticFrame, render_synthetic_frames

__all__ = ["FRAME_COUNT", "FRAME_RATE", "SyntheticFrame", "render_synthetic_frames"]
