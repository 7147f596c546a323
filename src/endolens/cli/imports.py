"""A faster start for commands that import large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Collect no garbage during the block, and never scan its objects afterwards: modules live until exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
