"""Run many series: on several processes where that pays, and with a progress bar."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from threadpoolctl import ThreadpoolController

WORTH_PROCESSES = 4.0  # estimated seconds of work; starting the workers takes one or two
CHUNK = 32


def run_all(
    function: Callable[..., Any],
    jobs: Sequence[tuple[Any, ...]],
    seconds: float,
    n_jobs: int | None,
    progress: bool | None,
) -> list[Any]:
    """`function(*job)` for each job, in order. All of them take about `seconds` on one core."""
    if n_jobs is None:
        n_jobs = _configured_jobs() or (-1 if seconds > WORTH_PROCESSES else 1)
    size = max(1, min(CHUNK, len(jobs) // 16))
    chunks = [jobs[start : start + size] for start in range(0, len(jobs), size)]
    done: Iterable[list[Any]] = (_run_chunk(function, chunk) for chunk in chunks)
    if n_jobs != 1 and len(chunks) > 1:
        from joblib import Parallel, delayed  # slow to import, and one series never needs it

        calls = (delayed(_run_chunk)(function, chunk) for chunk in chunks)
        done = Parallel(n_jobs, return_as="generator")(calls)
    if progress or (progress is None and seconds > 0.5 and sys.stderr.isatty()):
        from rich.console import Console
        from rich.progress import track

        console = Console(stderr=True)
        done = track(done, "Forecasting", len(chunks), console=console, transient=not progress)
    # Workers that are threads would each restore the limit that another had set.
    with _one_blas_thread():
        return [result for results in done for result in results]


def _configured_jobs() -> int | None:
    """The workers that an enclosing `joblib.parallel_config` asks for, such as a Dask cluster's."""
    if (joblib := sys.modules.get("joblib")) is None:
        return None
    backend, n_jobs = joblib.parallel.get_active_backend()
    if backend.nesting_level:  # this is already one job of many
        return 1
    return n_jobs or (None if isinstance(backend, joblib.parallel.LokyBackend) else -1)


def _run_chunk(function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
    with _one_blas_thread():
        return [function(*job) for job in jobs]


def _one_blas_thread() -> Any:
    """The matrices are small: more threads are slower, and would change the last digits."""
    return _thread_pools().limit(limits=1, user_api="blas")


_thread_pools = functools.cache(ThreadpoolController)
