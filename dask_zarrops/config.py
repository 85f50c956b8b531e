"""The ``zarrops.*`` settings of ``dask.config``."""

import os
from dataclasses import dataclass, field
from importlib.resources import files
from numbers import Real

import dask.config
import yaml
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

_DEFAULTS = yaml.safe_load(files(__package__).joinpath("zarrops.yaml").read_text("utf-8"))
dask.config.update_defaults(_DEFAULTS)


@dataclass(frozen=True)
class Settings:
    """The settings at one moment. Plans carry them, since workers have their own config."""

    split_every: int
    batch_bytes: int
    device: str
    max_bins: int
    max_chunk_bytes: int
    max_distinct: int
    max_state_bytes: int
    task_bytes: int
    min_compile_bytes: int
    max_labels: int
    scratch: str | None
    is_on_cluster: bool
    threads: int
    """Of the local scheduler."""
    fuses_tasks: bool
    """Viewers turn Dask's fusion off, so that their cache keeps whole blocks."""
    calls_functions: bool = True
    """Whether a function that we do not know may be called inside a scan."""
    is_handed_back: bool = False
    """Whether the graph is handed back without being run, so that any block may later be computed alone."""
    job: str = field(default="", repr=False, compare=False)
    """Under the hook, a hash of the computation's steps. It tells a job that is run again from another."""


def current_settings() -> Settings:
    """Read and check the settings."""
    device = _lookup("device")
    if device not in ("auto", "cpu", "gpu"):
        raise ValueError(f"zarrops.device must be 'auto', 'cpu' or 'gpu', not {device!r}")
    limits_in_flight()
    return Settings(
        split_every=_whole_number("split-every", minimum=2),
        batch_bytes=_whole_number("batch-size"),
        device=str(device),
        max_bins=_whole_number("max-bins"),
        max_chunk_bytes=_whole_number("max-chunk-size"),
        max_distinct=_whole_number("max-distinct"),
        max_state_bytes=_whole_number("max-state-size"),
        task_bytes=_whole_number("task-memory"),
        min_compile_bytes=_whole_number("min-compile-size", minimum=0),
        max_labels=_whole_number("max-labels"),
        scratch=_folder("scratch"),
        is_on_cluster=is_a_cluster(dask.config.get("scheduler", None)),
        threads=dask.config.get("num_workers", None) or CPU_COUNT,
        fuses_tasks=dask.config.get("optimization.fuse.active", None) is not False,
    )


def limits_in_flight() -> tuple[int, int]:
    """Return the requests and the bytes. They are those of this process, so no plan carries them."""
    return _whole_number("requests-in-flight"), _whole_number("memory-in-flight")


def is_a_cluster(scheduler: object) -> bool:
    """Takes a scheduler's name, a client, or the function that runs graphs."""
    owner = getattr(scheduler, "__self__", scheduler)
    return scheduler in ("dask.distributed", "distributed") or hasattr(owner, "run_on_scheduler")


def _folder(name: str) -> str | None:
    if (given := _lookup(name)) is None:
        return None
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise ValueError(f"zarrops.{name} must be the path of a local folder, not {given!r}")
    return os.path.abspath(os.path.expanduser(given))


def _lookup(name: str) -> object:
    return dask.config.get(f"zarrops.{name}", _DEFAULTS["zarrops"][name])


def _whole_number(name: str, minimum: int = 1) -> int:
    given = _lookup(name)
    try:
        value = parse_bytes(given) if isinstance(given, str) else given
    except ValueError:
        value = None
    if not isinstance(value, Real) or value % 1 != 0 or value < minimum:
        is_size = "size" in name or "memory" in name
        kind = "a size such as '32 MiB'" if is_size else f"an integer >= {minimum}"
        raise ValueError(f"zarrops.{name} must be {kind}, not {given!r}")
    return int(float(value))
