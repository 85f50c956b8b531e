"""Timers and counters that tasks fill in, and their running totals in this process."""

import json
import os
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PHASES = ("fetch", "decode", "kernel", "encode", "put")

Meter = defaultdict[str, float]
"""Seconds under the names in PHASES; otherwise ``*-bytes`` and ``*-chunks``."""

_INTERPRETER = uuid.uuid4().hex
_lock = threading.Lock()
_totals: Meter = defaultdict(float)
_spool: Path | None = None
_loading = threading.local()


def process_id() -> str:
    """A name for this process that no other machine or fork shares."""
    return f"{_INTERPRETER}-{os.getpid()}"


@contextmanager
def metered() -> Iterator[Meter]:
    """One task's meter. It is published once, at the end, to keep inner loops cheap."""
    meter: Meter = defaultdict(float)
    _loading.seconds = 0.0
    try:
        yield meter
    finally:
        if "kernel" in meter:
            meter["kernel"] = max(0.0, meter["kernel"] - _loading.seconds)
        _publish(meter)


def note_loading(seconds: float) -> None:
    """Time that this thread spent importing or compiling kernels, which is not kernel time."""
    _loading.seconds = getattr(_loading, "seconds", 0.0) + seconds


def process_totals() -> tuple[str, dict[str, float]]:
    """This process's name and everything metered in it so far."""
    with _lock:
        return process_id(), dict(_totals)


def spool_to(folder: str) -> None:
    """Keep this process's totals in a file, for a parent that cannot ask for them."""
    global _spool
    _totals.clear()
    _spool = Path(folder, process_id())


def _publish(meter: Meter) -> None:
    with _lock:
        for name, value in meter.items():
            _totals[name] += value
        if _spool is not None:
            _spool.write_text(json.dumps(_totals))
    if dashboard := getattr(sys.modules.get("distributed.metrics"), "context_meter", None):
        for name, value in meter.items():
            unit = "seconds" if name in PHASES else "bytes" if name.endswith("bytes") else "count"
            dashboard.digest_metric(f"zarr-{name}", value, unit)
