"""The scene classifier: whether a frame is inside the body, and which anatomical landmark it shows."""

import functools
import json
import threading
from dataclasses import dataclass

from onnxruntime import InferenceSession

from endolens.core.arrays import Box, Pixels
from endolens.inference.runtimes.onnx_runtime import open_session
from endolens.media.buffers import ImageBuffer
from endolens.media.resizing import resize_image
from endolens.modelfile.locate import BUNDLED_DIRECTORY
from endolens.results.scene import Scene

MODEL_PATH = BUNDLED_DIRECTORY / "scenes.onnx"
CROP_SIZE = 352
_load_lock = threading.Lock()


@functools.cache
def _load_classifier() -> tuple[InferenceSession, list[str]]:
    session = open_session(MODEL_PATH, threads=1)
    return session, json.loads(session.get_modelmeta().custom_metadata_map["class_names"])


def classify_scene(image: Pixels) -> Scene:
    """Classify `image`, the field of view as an RGB uint8 array of shape (height, width, 3), of any size.

    Thread-safe. Inference runs on the calling thread, and the first call loads the bundled model.
    """
    with _load_lock:
        session, class_names = _load_classifier()
    _, height, width, _ = session.get_inputs()[0].shape
    (probabilities,) = session.run(None, {"image": resize_image(image, width, height)[None]})
    return Scene(dict(zip(class_names, probabilities[0].tolist(), strict=True)))


@dataclass
class LazyScene:
    """A callable that returns the scene in `box` of `buffer`. The classifier runs on the first call only."""

    buffer: ImageBuffer
    box: Box
    crop: Pixels | None = None
    """The content of `box`, resized, if the caller already has it."""
    _scene: Scene | None = None

    def __call__(self) -> Scene:
        if self._scene is None:
            crop = self.buffer.crop_and_resize(self.box, CROP_SIZE, CROP_SIZE) if self.crop is None else self.crop
            self._scene = classify_scene(crop)
        return self._scene
