import numpy as np
import onnx
import onnxruntime

from endolens.export.graph_passes import add_initializer
from endolens.export.int8_products import quantize_wide_products


def test_wide_products_are_quantized_and_do_not_saturate():
    """Positive weights on bright inputs would overflow 16-bit sums if the weights had 8 bits."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        network (float[1, 160, 4, 4] image)
        => (float[1, 112, 4, 4] wide, float[1, 112, 2, 2] strided, float[1, 16, 112] linear)
        <float[1, 160, 4, 4] features, int64[3] shape = {1, 16, 160}> {
            features = Relu(image)
            wide = Conv(features, kernel, bias)
            strided = Conv<strides = [2, 2]>(features, kernel, bias)
            tokens = Reshape(features, shape)
            linear = MatMul(tokens, matrix)
        }""")
    random = np.random.default_rng(0)
    for name, shape in (("kernel", (112, 160, 1, 1)), ("bias", (112,)), ("matrix", (160, 112))):
        add_initializer(model.graph, name, random.uniform(0.7, 1, shape).astype(np.float32))
    inputs = {"image": random.uniform(0.8, 1, (1, 160, 4, 4)).astype(np.float32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    quantize_wide_products(model)
    assert sum(node.op_type == "DynamicQuantizeMatMul" for node in model.graph.node) == 2
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_output, expected_output, rtol=3e-3)
