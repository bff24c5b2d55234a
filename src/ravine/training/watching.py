"""What stands between a run and its user: the progress bar, and Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ravine.training.history import History

_REDRAW_SECONDS = 0.2


@contextmanager
def bar(shown: bool | None) -> Iterator[Callable[[float, str], None]]:
    """Yields a function of the share done and a text. By default, only a terminal shows it."""
    if not (sys.stderr is not None and sys.stderr.isatty() if shown is None else shown):
        yield lambda done, text: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    ) as display:
        task = display.add_task("", total=1.0)
        yield lambda done, text: display.update(
            task, completed=done, description=text, refresh=True
        )


@contextmanager
def progress_bar(history: History, shown: bool | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    drawn_at = -_REDRAW_SECONDS

    def draw() -> None:
        text = f"step {history.steps}  loss {history.recent_loss():.4g}"
        text += "".join(f"  validation {last.loss:.4g}" for last in history.validation[-1:])
        show(history.progress, text)

    def tick() -> None:
        nonlocal drawn_at
        if history.elapsed - drawn_at >= _REDRAW_SECONDS:
            drawn_at = history.elapsed
            draw()

    with bar(shown) as show:
        yield tick
        draw()


@contextmanager
def deferred_interrupts(wanted: bool) -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the step can end. A second acts at once."""
    asked = threading.Event()
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def handle(*_: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
