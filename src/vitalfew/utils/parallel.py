"""Thread-level parallelism with single-threaded BLAS, so that results do not depend on the core count."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

from threadpoolctl import ThreadpoolController

# Below this many rows, a job holds the GIL for most of its time.
MIN_THREADED_ROWS = 150

_lock = Lock()
# The limit is the whole process's, so the first caller sets it and the last one lifts it.
_limits: list[Any] = []
_controller = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The context is reentrant and thread-safe."""
    with _lock:
        _limits.append(None if _limits else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            if limit := _limits.pop():
                limit.restore_original_limits()


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], row_count: int
) -> list[Result]:
    """Apply `function` to `items`, in threads if each call processes at least `MIN_THREADED_ROWS` rows."""
    with limit_blas_threads():
        if row_count < MIN_THREADED_ROWS or len(items) < 2:
            return [function(item) for item in items]
        with ThreadPoolExecutor(min(len(items), os.cpu_count() or 1)) as pool:
            return list(pool.map(function, items))
