"""ONNX export, its graph passes and the parity check against torch."""

from endolens.export.exporter import export_onnx

__all__ = ["export_onnx"]
