"""A three-class ONNX model with known outputs: each class responds to a colour, and cyan belongs to two classes."""

import cv2
import numpy as np

from endolens.modelfile.info import ClassSpec, ModelInfo

GREEN, BLUE, CYAN = (30, 200, 30), (30, 30, 200), (30, 200, 200)
CLASS_NAMES = ("green", '=<b>blue</b>, "É/胃"', "absent")


def save_color_model(path, class_names=CLASS_NAMES, min_confidences=(0.9, 0.9, 0.9)):
    """The logits are 20 (G - R) - 4, 20 (B - R) - 4 and -9. So the confidence of a full colour is about 0.9999."""
    from onnx import TensorProto, helper, numpy_helper, save_model

    weight = np.array([[-20, 20, 0], [-20, 0, 20], [0, 0, 0]], np.float32)[..., None, None]
    graph = helper.make_graph(
        [helper.make_node("Conv", ["image", "weight", "bias"], ["logits"])],
        "colors",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, 256, 256])] for name in ("image", "logits")),
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(np.float32([-4, -4, -9]), "bias")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    classes = [
        ClassSpec(name=name, min_confidence=value) for name, value in zip(class_names, min_confidences, strict=False)
    ]
    info = ModelInfo(
        architecture="lite", options={}, input_size=256, restores=False, parameters=12, gmac=0.0, classes=classes
    )
    helper.set_model_props(model, info.to_metadata())
    save_model(model, path)
    return path


def draw_discs(image, *discs):
    """Return a copy of `image` with each (center, radius, color) disc."""
    image = image.copy()
    for center, radius, color in discs:
        cv2.circle(image, center, radius, color, -1)
    return image
