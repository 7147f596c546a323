"""Write test_vectors/: synthetic frames, with the package's crop and mask for each. Run it after `lite` changes."""

import json
from pathlib import Path

import endolens
from endolens.media.images import write_image
from endolens.synthetic.clip import render_synthetic_frames

DIRECTORY = Path(__file__).with_name("test_vectors")
FRAMES = {"polyp": (145, 640, 400), "small": (95, 384, 256), "low_confidence": (0, 384, 256)}
"""The index, width and height of each. `small` is upscaled. `low_confidence` has a region that is no finding."""

if __name__ == "__main__":
    predictor, crops = endolens.load("lite"), {}
    for name, (index, width, height) in FRAMES.items():
        (frame,) = render_synthetic_frames(width, height, [index], seed=2)
        result = predictor(frame.pixels, restore=False)
        write_image(DIRECTORY / f"{name}.png", frame.pixels)
        write_image(DIRECTORY / f"{name}.mask.png", result.mask)
        crops[name] = list(result.field)
    (DIRECTORY / "crops.json").write_text(json.dumps(crops) + "\n")
