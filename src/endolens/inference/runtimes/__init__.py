"""The backends that run a network: ONNX Runtime, torch and CUDA graphs. `base.open_runtime` selects one."""
