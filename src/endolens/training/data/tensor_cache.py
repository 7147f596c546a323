"""Per-frame tensors of one shape, kept on the training device or streamed from a temporary file."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class CacheLocation(NamedTuple):
    device: torch.device
    max_bytes: float
    """A larger cache is streamed."""
    scratch_directory: Path
    """A streamed cache is an unlinked file in this directory, so that it cannot outlive the process."""


class TensorCache:
    """Rows are written once, in order, and then read by index."""

    def __init__(self, rows: Iterator[Tensor], row_count: int, location: CacheLocation) -> None:
        first = next(rows)
        rows, shape = itertools.chain([first], rows), (row_count, *first.shape)
        self.location, self.is_streamed = location, first.nbytes * row_count > location.max_bytes
        if self.is_streamed:
            with tempfile.TemporaryFile(dir=location.scratch_directory) as file:
                for row in rows:
                    file.write(row.contiguous().cpu().numpy().data)  # on a full disk, a mapped write would be SIGBUS
                file.flush()
                self.values = torch.from_numpy(np.memmap(file, np.uint8, "r+")).view(first.dtype).view(shape)
        else:
            self.values = torch.empty(shape, dtype=first.dtype, device=location.device)
            for index, row in enumerate(rows):
                self.values[index] = row

    def get_rows(self, indices: NDArray[np.int64]) -> Tensor:
        """Return the rows at `indices` on the device, without synchronising with it."""
        device = self.location.device
        if not self.is_streamed:
            return self.values[torch.from_numpy(indices).to(device, non_blocking=True)]
        rows = self.values.new_empty((len(indices), *self.values.shape[1:]), pin_memory=device.type == "cuda")
        # This runs in a thread of its own, where a torch copy would start a second OpenMP team. With more threads
        # than cores, OpenMP puts the network's threads to sleep after every operation.
        np.take(self.values.numpy(), indices, axis=0, out=rows.numpy())
        return rows.to(device, non_blocking=True)
