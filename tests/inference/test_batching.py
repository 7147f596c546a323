import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from endolens.inference.runtimes.batching import DynamicBatcher


def submit_concurrent_calls(process_batch, count, max_size):
    """Return the futures of `count` calls, and their batches. The others are queued during the first batch."""
    batches, started = [], threading.Event()

    def block_first_batch(worker_index, items):
        batches.append(items)
        started.set()
        deadline = time.monotonic() + 30
        while len(batches) == 1 and len(batcher._queue) < count - 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        return process_batch(items)

    batcher = DynamicBatcher(block_first_batch, max_size)
    with ThreadPoolExecutor(count) as pool:
        first = pool.submit(batcher, 0)
        started.wait()
        return [first, *(pool.submit(batcher, item) for item in range(1, count))], batches


def test_queued_calls_are_batched_and_get_their_own_outputs():
    futures, batches = submit_concurrent_calls(lambda items: [-item for item in items], 11, max_size=4)
    assert [future.result() for future in futures] == [-item for item in range(11)]
    assert [len(batch) for batch in batches] == [1, 4, 4, 2]


@pytest.mark.parametrize("exception_type", [ValueError, KeyboardInterrupt])
def test_exception_propagates_only_to_its_own_batch(exception_type):
    def process_batch(items):
        if len(items) == 3:
            raise exception_type
        return items

    futures, batches = submit_concurrent_calls(process_batch, 6, max_size=3)
    assert {item for item, future in enumerate(futures) if isinstance(future.exception(), exception_type)} == set(
        batches[1]
    )


@pytest.fixture
def default_sigint_handler():
    """A shell's background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_interrupted_caller_leaves_the_queue(default_sigint_handler):
    """SIGINT arrives while the main thread waits behind another thread's batch."""
    started, resumed = threading.Event(), threading.Event()

    def interrupt_main_thread(worker_index, items):
        if items == ["first"]:
            started.set()
            while not resumed.wait(0.05):
                if batcher._queue:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    resumed.wait(30)
        return items

    batcher = DynamicBatcher(interrupt_main_thread, 4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(batcher, "first")
        started.wait()
        with pytest.raises(KeyboardInterrupt):
            batcher("interrupted")
        resumed.set()
    assert batcher._idle_indices == [0]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_batches_of_one_worker_never_run_concurrently(worker_count):
    locks, used_indices = [threading.Lock() for _ in range(worker_count)], set()

    def process_batch(worker_index, items):
        assert locks[worker_index].acquire(blocking=False)
        used_indices.add(worker_index)
        time.sleep(0.0001)
        locks[worker_index].release()
        return items

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(DynamicBatcher(process_batch, 4, worker_count), range(2000))) == list(range(2000))
    assert len(used_indices) == worker_count
