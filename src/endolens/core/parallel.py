"""Core counts, thread configuration, and an ordered parallel map with bounded memory."""

import math
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")


def get_core_count() -> int:
    """Return the number of cores in this process's affinity mask, capped by its CPU quota rounded up."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(core_count, read_cpu_quota()))


@cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the smallest quota, in cores, of this process's cgroup (v1 or v2) and its ancestors, or infinity."""
    quotas = [math.inf]
    with suppress(OSError):  # only Linux has cgroups
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            cgroup = Path(name.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):  # a container may mount its own cgroup as the root
                with suppress(OSError):
                    quota, period = " ".join((mount / ancestor / file).read_text() for file in files).split()
                    if quota not in ("max", "-1"):
                        quotas.append(int(quota) / int(period))
    return min(quotas)


def get_codec_thread_count() -> int:
    """Return the thread count for a video decoder or encoder, which shares the cores with the network."""
    return min(max(1, get_core_count() // 2), 8)


def map_in_order(
    function: Callable[[Item], Output], items: Iterable[Item], workers: int | None = None
) -> Generator[Output, None, None]:
    """Yield `function(item)` in input order, computed on `workers` threads (default: one per core).

    At most two items per worker are prefetched. The workers advance `items` under a lock, so producing an item
    (decoding a frame) needs no extra thread.
    """
    workers = workers or get_core_count()
    iterator, iterator_lock = iter(items), threading.Lock()
    unassigned_futures: deque[Future[list[Output]]] = deque()

    def process_next() -> None:
        try:
            with iterator_lock:
                future = unassigned_futures.popleft()
                next_items = list(islice(iterator, 1))
            future.set_result([function(item) for item in next_items])
        except BaseException as error:
            future.set_exception(error)

    def submit_next() -> Future[list[Output]]:
        unassigned_futures.append(future := Future[list[Output]]())
        pool.submit(process_next)
        return future

    pool = ThreadPoolExecutor(workers)
    try:
        pending = deque(submit_next() for _ in range(2 * workers))
        while outputs := pending.popleft().result():
            pending.append(submit_next())
            yield outputs.pop()
    finally:
        pool.shutdown(cancel_futures=True)


def configure_process_threads() -> None:
    """Disable OpenCV's thread pool and tune the allocator, for a process that runs one worker thread per core."""
    import cv2

    cv2.setNumThreads(1)
    _configure_allocator()


def _configure_allocator() -> None:
    """Stop glibc from unmapping freed frames: the page faults take a seventh of a 1080p image's time."""
    if platform.libc_ver()[0] == "glibc":
        import ctypes

        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
