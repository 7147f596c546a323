"""CUDA's streams and graphs, mocked on the CPU. As on a GPU, a graph repeats its captured operations on the same
tensors that it was captured with, and a capture may not read a value or copy data from the host.

Streams and synchronisation are no-ops, so the mock cannot detect a race.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

UNCAPTURABLE_OPERATIONS = (
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "lift_fresh",
    "equal",
    "masked_select",
)


class MockGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket.__name__ not in UNCAPTURABLE_OPERATIONS, f"{operation} cannot be captured"
        output = operation(*arguments, **options or {})
        if not operation.is_view:
            self.steps.append((operation, arguments, options or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, output in self.steps:
            for old, new in zip(tree_leaves(output), tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    with graph:
        yield


def install_mock(patch):
    """Make the CUDA path run on device "cpu"."""
    patch(torch.cuda, "Stream", lambda device, priority=0: SimpleNamespace(synchronize=lambda: None))
    patch(torch.cuda, "stream", nullcontext)
    patch(torch.cuda, "graph_pool_handle", object)
    patch(torch.cuda, "CUDAGraph", MockGraph)
    patch(torch.cuda, "graph", capture_graph)
    patch(torch.cuda, "synchronize", lambda device=None: None)
    patch(torch.Tensor, "pin_memory", lambda tensor: tensor)
