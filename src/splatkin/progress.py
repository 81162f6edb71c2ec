"""Progress events. Stages emit them, and the caller's listener decides what to show."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import length_hint
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

if TYPE_CHECKING:  # `splatkin --help` imports this module, and must not wait for NumPy.
    from splatkin.arrays import Array


@dataclass(frozen=True)
class ProgressEvent:
    """A stage starts with `completed == 0` and ends with `completed == total`."""

    stage: str
    """The stage's display name. Empty for an event that only carries a `message`."""
    completed: int = 0
    total: int | None = None
    """None while the amount of work is unknown."""
    message: str = ""
    preview: "Callable[[], Array] | None" = None
    """Renders the stage's current result as (H, W, 3) uint8 RGB. It is valid only while the listener runs."""


type ProgressListener = Callable[[ProgressEvent], object]

_listeners: ContextVar[tuple[ProgressListener, ...]] = ContextVar("listeners", default=())


@contextmanager
def send_progress_to(listener: ProgressListener) -> Iterator[None]:
    """Call `listener` with each event in this block, possibly from worker threads.

    An exception that `listener` raises cancels the job and propagates to the job's caller.
    """
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Draw progress bars, with the remaining time, on standard error for the stages in this block."""
    terminal = _TerminalListener()
    try:
        with send_progress_to(terminal):
            yield
    finally:
        terminal.close()


def track_progress[T](
    items: Iterable[T], stage: str, total: int | None = None, preview: "Callable[[], Array] | None" = None
) -> Iterator[T]:
    """Yield `items` and emit an event after each. `total` is an upper bound, by default the length of `items`."""
    total = total or length_hint(items) or None
    _emit_event(ProgressEvent(stage, 0, total))
    completed = 0
    for completed, item in enumerate(items, 1):
        yield item
        _emit_event(ProgressEvent(stage, completed, total, preview=preview))
    if completed != total:
        _emit_event(ProgressEvent(stage, total or completed, total or completed))


@contextmanager
def report_task(stage: str) -> Iterator[None]:
    """Report the block as a stage with one step."""
    for _ in track_progress([None], stage):
        yield


@contextmanager
def report_transient_task(stage: str) -> Iterator[None]:
    """Report the block as a stage of unknown length. The terminal removes its bar at the end."""
    _emit_event(ProgressEvent(stage))
    yield
    _emit_event(ProgressEvent(stage, 1, 1))


def log_message(message: str) -> None:
    _emit_event(ProgressEvent("", message=message))


def _emit_event(event: ProgressEvent) -> None:
    for listener in _listeners.get():
        listener(event)


class _TerminalListener:
    """One bar for each stage, with messages printed above the bars."""

    def __init__(self) -> None:
        self._display = Progress(
            TextColumn("{task.description:<28}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._tasks: dict[str, TaskID] = {}
        self._transient_tasks: set[TaskID] = set()

    def __call__(self, event: ProgressEvent) -> None:
        if event.message:
            self._display.console.print(event.message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not event.stage:
            return
        if event.completed == 0 and event.total != 0:
            self._display.start()
            self._tasks[event.stage] = self._display.add_task(event.stage, total=event.total)
            if event.total is None:
                self._transient_tasks.add(self._tasks[event.stage])
        elif (task := self._tasks[event.stage]) in self._transient_tasks:
            self._display.update(task, visible=event.completed != event.total)
        else:
            self._display.update(task, completed=event.completed)

    def close(self) -> None:
        if self._display.live.is_started:
            self._display.stop()
