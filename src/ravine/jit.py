"""How ravine compiles its Numba kernels, and launches them on several threads."""

import functools
import hashlib
import inspect
import multiprocessing
import os
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import numba


def kernel(
    function: Callable[..., Any], *, parallel: bool = False, uses: Iterable[Any] = ()
) -> Any:
    """Compile on first use, and keep the machine code on disk where a folder can be written.

    Numba's cache watches only the function's own file. List in `uses` the modules or functions
    of other files that are compiled into it, and a change to those files recompiles it too.
    """
    function = _renamed(function, _digest(uses) + ("_parallel" if parallel else ""))
    # Full fastmath would hide NaNs; contraction only allows fused multiply-adds.
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return numba.njit(function, cache=True, parallel=parallel, **options)
    except RuntimeError:  # no writable cache folder
        return numba.njit(function, parallel=parallel, **options)


class Threaded:
    """A function with a `prange` loop, called as `threaded(threads, *arguments)`.

    It runs on at most that many threads, and leaves the thread counts of torch and Numba as they
    were. Where a pool is unsafe it runs on the calling thread alone: in a forked child, which
    inherits a pool with no threads in it, and while another Python thread is using the pool.

    Numba shares torch's OpenMP pool, and OpenMP ends the threads that a smaller team leaves idle.
    So beside torch, ask for 1 or `torch.get_num_threads()`, nothing in between.
    """

    def __init__(self, function: Callable[..., Any], *, uses: Iterable[Any] = ()) -> None:
        uses = tuple(uses)
        self.serial = kernel(function, uses=uses)
        self.parallel = kernel(function, parallel=True, uses=uses)

    def __call__(self, threads: int, *arguments: Any) -> Any:
        threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        if threads <= 1 or not _pool.acquire(blocking=False):
            return self.serial(*arguments)
        try:
            _start_pool()
            return _with_threads(threads, self.parallel, arguments)
        finally:
            _pool.release()


_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child never gets the pool: the lock is taken, if it was not already, and never released.
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


@functools.cache
def _start_pool() -> None:
    """Start Numba's threads without its two side effects on the rest of the program."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    # Numba sets OpenMP's thread count, which is also torch's, for the thread that starts it.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    # It also fixes the start method, after which a user's `set_start_method` would raise.
    multiprocessing.set_start_method(start_method, force=True)


def _with_threads(threads: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    before = numba.get_num_threads()
    if threads == before:
        return function(*arguments)
    numba.set_num_threads(threads)
    try:
        return function(*arguments)
    finally:
        numba.set_num_threads(before)


def _digest(uses: Iterable[Any]) -> str:
    modules = [inspect.getmodule(getattr(each, "py_func", each)) for each in uses]
    source = "".join(inspect.getsource(module) for module in modules if module)
    return "_" + hashlib.sha256(source.encode()).hexdigest()[:8] if source else ""


def _renamed(function: Any, suffix: str) -> Any:
    """A copy under another name. The cache files go by name, and ignore compiler options."""
    copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__qualname__, copy.__doc__ = function.__qualname__ + suffix, function.__doc__
    return copy
