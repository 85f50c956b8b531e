"""``profile``: where the time of this package's tasks went, on any scheduler."""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import dask.config
from dask.utils import format_bytes

from dask_zarrops.metrics import PHASES, process_totals, spool_to
from dask_zarrops.tables import html_table, text_table

SMALL_CHUNK_BYTES = 256 << 10

_ADVICE = {
    "fetch": "storage-bound: use more threads than cores, faster storage or a stronger codec",
    "put": "storage-bound: use more threads than cores, faster storage or a stronger codec",
    "decode": "codec-bound: add cores, or store the array with a faster codec such as Blosc-LZ4",
    "encode": "codec-bound: add cores, or write with a faster codec such as Blosc-LZ4",
    "kernel": "kernel-bound: add cores, or ask for several statistics in one compute",
}
_LOOPS = {
    None: "",
    "compiled": ", by the compiled loop",
    "Python": ", by the Python loop",
    "both": ", by both loops",
}


class Profile:
    """The times and counts that :func:`profile` has measured."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self.wall_seconds = 0.0

    def __enter__(self) -> "Profile":
        self._exits = ExitStack()
        self._spool = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="zarrops-"))
        setting = "multiprocessing.initializer"
        initializer = partial(_start_process, self._spool, dask.config.get(setting, None))
        self._exits.enter_context(dask.config.set({setting: initializer}))
        self._latest = _totals_by_process()
        self._before, self._started = dict(self._latest), perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            self.refresh()
            for file in Path(self._spool).iterdir():
                for name, value in json.loads(file.read_text() or "{}").items():
                    self._totals[name] = self._totals.get(name, 0) + value

    def refresh(self) -> None:
        """Bring the figures up to date while the context is still open."""
        self.wall_seconds = perf_counter() - self._started
        self._latest |= _totals_by_process()
        totals: dict[str, float] = defaultdict(float)
        for process, figures in self._latest.items():
            for name, value in figures.items():
                totals[name] += value - self._before.get(process, {}).get(name, 0)
        self._totals = dict(totals)

    @property
    def seconds(self) -> dict[str, float]:
        """Thread time in fetch, decode, kernel, encode and put."""
        return {phase: self._totals.get(phase, 0.0) for phase in PHASES}

    @property
    def bytes(self) -> dict[str, int]:
        """Bytes fetched, decoded, written and spilled.

        For showing progress, "covered" is the values dealt with, absent chunks included, and
        "planned" is those that writes have set out to cover.
        """
        return self._counted(
            "bytes", "fetched", "decoded", "written", "spilled", "covered", "planned"
        )

    @property
    def chunks(self) -> dict[str, int]:
        """Chunks decoded, written, and skipped because they were absent or all fill."""
        return self._counted("chunks", "decoded", "written", "skipped")

    @property
    def loop(self) -> str | None:
        """Which read loop decoded the chunks: "compiled", "Python" or "both"."""
        compiled, decoded = self._counted("chunks", "compiled", "decoded").values()
        if not decoded:
            return None
        return "compiled" if compiled == decoded else "both" if compiled else "Python"

    @property
    def bottleneck(self) -> str | None:
        """The phase that took longest."""
        seconds = self.seconds
        return max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None

    @property
    def advice(self) -> str:
        if self.bottleneck is None:
            return "no task of dask-zarrops ran; explain() says why"
        count = self.chunks["decoded"]
        if count >= 64 and (size := self.bytes["decoded"] // count) < SMALL_CHUNK_BYTES:
            return f"chunks too small ({format_bytes(size)}): copy to chunks of 1 MiB or more"
        if self.wall_seconds > 1 + 4 * sum(self.seconds.values()):
            return "most of the time went elsewhere: on loading kernels, on the graph or on Dask's own tasks"
        return _ADVICE[self.bottleneck]

    def _counted(self, unit: str, *kinds: str) -> dict[str, int]:
        return {kind: round(self._totals.get(f"{kind}-{unit}", 0)) for kind in kinds}

    def _rows(self) -> list[list[str]]:
        total, size, chunks = sum(self.seconds.values()) or 1, self.bytes, self.chunks
        notes = {
            "fetch": format_bytes(size["fetched"]),
            "decode": f"{format_bytes(size['decoded'])} in {chunks['decoded']:,} chunks"
            + _LOOPS[self.loop],
            "put": f"{format_bytes(size['written'])} in {chunks['written']:,} chunks",
        }
        return [
            ["phase", "seconds", "share", ""],
            *(
                [p, f"{s:.3f}", f"{s / total:.0%}", notes.get(p, "")]
                for p, s in self.seconds.items()
            ),
            ["wall", f"{self.wall_seconds:.3f}", "", f"{chunks['skipped']:,} chunks skipped"],
        ]

    def __repr__(self) -> str:
        return f"{text_table(self._rows())}\n{self.advice}"

    def _repr_html_(self) -> str:
        return html_table(self._rows()) + html_table([[self.advice]], align="left")


def profile() -> Profile:
    """Measure this package's tasks within a ``with`` block, on any scheduler.

    It counts all such tasks that end meanwhile in this process, its process pool and the current
    cluster, whoever started them.

    Returns
    -------
    Profile
        Afterwards it has ``seconds``, ``bytes`` and ``chunks`` (dicts), ``loop``,
        ``bottleneck`` and ``advice``. It prints as text and displays as HTML.

    Examples
    --------
    >>> import numpy as np, zarr, dask_zarrops as zo
    >>> z = zarr.create_array({}, data=np.array([0, 0, 1, 2]), chunks=(2,))
    >>> with profile() as measured:
    ...     _ = zo.histogram(z, 2, (0, 2))[0].compute()
    >>> measured.chunks
    {'decoded': 1, 'written': 0, 'skipped': 1}
    """
    return Profile()


def _start_process(spool: str, initializer: Callable[[], Any] | None) -> None:
    spool_to(spool)
    if initializer is not None:
        initializer()


def _totals_by_process() -> dict[str, dict[str, float]]:
    totals = [process_totals()]
    # Another thread may be halfway through importing it.
    if get_client := getattr(sys.modules.get("distributed"), "get_client", None):
        with suppress(ValueError, OSError):  # No client, or its cluster has gone.
            chosen = dask.config.get("scheduler", None)
            client = chosen if hasattr(chosen, "run_on_scheduler") else get_client()
            if not client.asynchronous:
                totals += client.run(process_totals, on_error="ignore").values()
    return dict(totals)
