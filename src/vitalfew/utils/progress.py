"""Progress on standard error: a live bar in a terminal, and periodic lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from threading import Event, Thread
from typing import Any, Self

SECONDS_BEFORE_FIRST_LINE = 2.0
SECONDS_BETWEEN_LINES = 10.0


class ProgressListener:
    """An observer of a run, such as Prefect. This base class ignores every event."""

    def on_message(self, message: str) -> None:
        pass

    def run_batch(self, label: str, size: int, run_evaluations: Callable[[], None]) -> None:
        """Call `run_evaluations`, which evaluates a batch of `size` points. An override must call it too."""
        run_evaluations()

    def track_progress(self, progress: Progress) -> AbstractContextManager[None]:
        return nullcontext()


PROGRESS_LISTENER = ContextVar("progress_listener", default=ProgressListener())  # noqa: B039 (it holds no state)


@contextmanager
def use_progress_listener(listener: ProgressListener) -> Iterator[None]:
    token = PROGRESS_LISTENER.set(listener)
    try:
        yield
    finally:
        PROGRESS_LISTENER.reset(token)


def log_message(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)
    PROGRESS_LISTENER.get().on_message(escape_control_characters(message))


def escape_control_characters(text: str) -> str:
    """Escape the characters in `text` that a terminal would interpret, except newlines and tabs."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text
    )


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


class Progress:
    """The progress of new calls. Reused ones are subtracted from `total`. It is silent without `label`."""

    def __init__(self, label: str | None = None, total: int = 0) -> None:
        self.label, self.total, self.done_count, self.failed_count = label, total, 0, 0
        self._start_time = self._last_line_time = 0.0
        self._bar: Any = None
        self._displays = ExitStack()

    def __enter__(self) -> Self:
        return self

    def start_display(self) -> None:
        """Start the display, if it is not running. Call this once there is a call to make."""
        if self._start_time or not self.label:
            return
        self._start_time = self._last_line_time = time.monotonic()
        self._displays.enter_context(PROGRESS_LISTENER.get().track_progress(self))
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn
            from rich.progress import Progress as Bar

            self._bar = Bar(self.label, BarColumn(), "{task.description}", console=Console(stderr=True))
            self._task = self._bar.add_task(self._format_status(), total=self.total)
            self._displays.enter_context(self._bar)

    def add_results(self, done: int, failed: int) -> None:
        self.done_count, self.failed_count = self.done_count + done, self.failed_count + failed
        if self._bar:
            self._bar.update(
                self._task, completed=self.done_count, total=self.total, description=self._format_status()
            )
        elif self.label and time.monotonic() > self._last_line_time + SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            log_message(str(self))

    @property
    def percent(self) -> float:
        return min(100 * self.done_count / max(self.total, 1), 100.0)

    def _format_counts(self) -> str:
        return f"{self.done_count:,}/{self.total:,} calls done, {self.failed_count:,} failed"

    def _format_status(self) -> str:
        if not 0 < self.done_count < self.total:
            return self._format_counts()
        seconds_per_call = (time.monotonic() - self._start_time) / self.done_count
        remaining = format_duration(seconds_per_call * (self.total - self.done_count))
        return f"{self._format_counts()}, {remaining} left"

    def __str__(self) -> str:
        return f"{self.label}: {self._format_status()}"

    def __exit__(self, error: object, *_: object) -> None:
        if not error:
            self.total = self.done_count
        self._displays.close()
        if self.label and self.done_count and not self._bar:
            log_message(f"{self.label}: {self._format_counts()}")


class ComputationProgress:
    """Reports a computation's progress from a thread, starting after `SECONDS_BEFORE_FIRST_LINE`."""

    def __init__(self, label: str, unit: str = "", total: int = 1) -> None:
        self._label, self._unit, self._total, self._done_count = label, unit, total, 0
        self._finished = Event()

    def track_items[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self._done_count += 1

    def __enter__(self) -> Self:
        self._thread = Thread(target=copy_context().run, args=[self._report_periodically], daemon=True)
        self._thread.start()
        return self

    def _report_periodically(self) -> None:
        start_time, timeout = time.monotonic(), SECONDS_BEFORE_FIRST_LINE
        while not self._finished.wait(timeout):
            count = f"{self._done_count:,}/{self._total:,} {self._unit} done, " if self._total > 1 else ""
            log_message(f"{self._label}: {count}{format_duration(time.monotonic() - start_time)} so far")
            timeout = SECONDS_BETWEEN_LINES

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()
