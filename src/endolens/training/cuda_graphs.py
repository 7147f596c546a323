"""The forward and backward pass as a CUDA graph. A small network's step is otherwise spent launching kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TrainingPass = Callable[..., dict[str, Tensor]]
WARMUP_PASS_COUNT = 2
"""Libraries choose their kernels, and torch compiles, in passes that cannot be captured."""


class CapturedPass(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    terms: dict[str, Tensor]
    gradients: list[Tensor | None]


class GraphedPass:
    """Replaces `run_pass`, which takes tensors, leaves gradients on `parameters` and returns loss terms."""

    def __init__(self, run_pass: TrainingPass, parameters: Sequence[Tensor]) -> None:
        self.run_pass, self.parameters = run_pass, parameters
        self.captures: dict[torch.Size, CapturedPass] = {}

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        if (shape := inputs[0].shape) not in self.captures:
            self.captures[shape] = self._capture_pass([tensor.clone() for tensor in inputs])
        capture = self.captures[shape]
        for static_input, tensor in zip(capture.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        capture.graph.replay()
        for parameter, gradient in zip(self.parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return {name: term.clone() for name, term in capture.terms.items()}

    def _capture_pass(self, inputs: list[Tensor]) -> CapturedPass:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_PASS_COUNT):
                self.run_pass(*inputs)
                for parameter in self.parameters:
                    parameter.grad = None  # so that the captured pass writes its gradients, and does not add to them
        # The thread that streams frames from disk may use the GPU meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            terms = self.run_pass(*inputs)
        return CapturedPass(graph, inputs, terms, [parameter.grad for parameter in self.parameters])
