"""What surrounds every computation: the scheduler, the progress bar and the profile."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import click
import dask.config
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from dask_zarrops.profiling import Profile

_LOCAL_SCHEDULERS = ("threads", "processes", "sync", "synchronous", "single-threaded")
_POLL_SECONDS = 0.2


@contextmanager
def scheduled(scheduler: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if scheduler in _LOCAL_SCHEDULERS:
            stack.enter_context(dask.config.set(scheduler=scheduler))
        elif scheduler:
            try:
                stack.enter_context(import_module("distributed").Client(scheduler, timeout=10))
            except (OSError, ValueError) as error:
                raise OSError(f"cannot reach a scheduler at {scheduler}: {error}") from error
        yield


@contextmanager
def watched(verb: str, pass_bytes: int, show_profile: bool) -> Iterator[Profile]:
    """Show progress on a terminal. Without ``pass_bytes``, a write says how much it has planned."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, finished = bar.add_task(verb, total=pass_bytes or None), threading.Event()

    def follow(profile: Profile) -> None:
        while not finished.wait(_POLL_SECONDS):
            profile.refresh()
            done, total = profile.bytes["covered"], pass_bytes or profile.bytes["planned"]
            if total:
                passes = max(1, -(-done // total))
                title = verb if passes == 1 else f"{verb}, pass {passes}"
                bar.update(task, completed=done, total=total * passes + 1, description=title)

    with Profile() as profile, ExitStack() as stack:
        if console.is_terminal:
            follower = threading.Thread(target=follow, args=[profile], daemon=True)
            stack.enter_context(bar)
            follower.start()
            stack.callback(follower.join, 2)
            stack.callback(finished.set)
        yield profile
    if show_profile:
        click.echo(repr(profile), err=True)
