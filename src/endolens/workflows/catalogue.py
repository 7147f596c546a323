"""Describing models without loading torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from endolens.modelfile.architectures import BUNDLED_MODELS, ArchitectureSpec, list_architectures
from endolens.modelfile.header import read_model_info
from endolens.modelfile.locate import is_onnx, locate_model


def describe_models(models: Sequence[str]) -> Iterator[str]:
    """Yield a description of each of `models` (names, run directories or files), or of all named models."""
    architectures = list_architectures()
    for model in models or BUNDLED_MODELS | architectures:
        is_untrained = model in architectures and model not in BUNDLED_MODELS and not (models and Path(model).exists())
        yield "\n  ".join(_describe_architecture(architectures[model]) if is_untrained else _describe_file(model))


def _describe_architecture(spec: ArchitectureSpec) -> Iterator[str]:
    yield f"{spec.name}: {spec.description}"
    if spec.default_cost:
        yield _format_cost(*spec.default_cost)
    yield f"No weights ship. Train them: endolens train DATASET -o RUN --model {spec.name}"


def _describe_file(model: str) -> Iterator[str]:
    path = locate_model(model, for_torch=model in BUNDLED_MODELS)
    if is_onnx(path):
        from endolens.inference.runtimes.onnx_runtime import read_onnx_info

        info = read_onnx_info(path)
    else:
        info = read_model_info(path)
    yield f"{model}: {BUNDLED_MODELS.get(model, info.architecture)}"
    yield _format_cost(info.parameters, info.gmac, info.input_size)
    for spec in info.classes:
        yield (
            f"Outlines {spec.name}{' and restores' if info.restores else ''}; "
            f"threshold {spec.threshold:g}, minimum confidence {spec.min_confidence:g}"
        )
    yield f"Training data: {info.training.data or 'not recorded'}"
    if info.training.terms:
        yield f"Terms: {info.training.terms}"


def _format_cost(parameters: int, gmac: float, input_size: int) -> str:
    return f"{parameters / 1e6:.2f} M parameters, {gmac:.2f} GMAC, input {input_size}x{input_size}"
