"""What surrounds every computation: the scheduler, the progress bar and the profile."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import click
import dask.config
import dask.threaded

from dask_zarrops.api.profiling import Profile

_LOCAL_SCHEDULERS = ("threads", "processes", "sync", "synchronous", "single-threaded")
_POLL_SECONDS = 0.2


@contextmanager
def scheduled(scheduler: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if not (scheduler or dask.config.get("scheduler", None)):
            # Given no scheduler, or only its name, Dask imports all of distributed to look for one.
            stack.enter_context(dask.config.set(scheduler=dask.threaded.get))
        elif scheduler in _LOCAL_SCHEDULERS:
            stack.enter_context(dask.config.set(scheduler=scheduler))
        elif scheduler:
            try:
                stack.enter_context(import_module("distributed").Client(scheduler, timeout=10))
            except (OSError, ValueError) as error:
                raise OSError(f"cannot reach a scheduler at {scheduler}: {error}") from error
            logging.getLogger("asyncio").addFilter(_is_news)
        yield


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to log a record. After Ctrl-C, asyncio logs an AllExit for each awaited result."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "AllExit"


@contextmanager
def watched(verb: str, pass_bytes: int, show_profile: bool) -> Iterator[Profile]:
    """Show progress on a terminal. Without ``pass_bytes``, a write says how much it has planned."""
    with Profile() as profile, ExitStack() as stack:
        if sys.stderr.isatty():
            stack.enter_context(_progress_bar(verb, pass_bytes, profile))
        yield profile
    if show_profile:
        click.echo(repr(profile), err=True)


@contextmanager
def _progress_bar(verb: str, pass_bytes: int, profile: Profile) -> Iterator[None]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, finished = bar.add_task(verb, total=pass_bytes or None), threading.Event()

    def follow() -> None:
        while not finished.wait(_POLL_SECONDS):
            profile.refresh()
            done, total = profile.bytes["covered"], pass_bytes or profile.bytes["planned"]
            if total:
                passes = max(1, -(-done // total))
                title = verb if passes == 1 else f"{verb}, pass {passes}"
                bar.update(task, completed=done, total=total * passes + 1, description=title)

    follower = threading.Thread(target=follow, daemon=True)
    with bar:
        follower.start()
        try:
            yield
        finally:
            finished.set()
            follower.join(2)
