"""When a process loads the compiled kernels.

Loading them takes most of a second, and compiling them for the first time about ten. A job that
paid for that could be slower than stock, which the generic back end is not. So a process starts on
that one, and changes over for good once it has enough work to repay the wait.
"""

from dataclasses import dataclass, field
from math import isnan

from dask.base import tokenize

from dask_zarrops.config import Settings
from dask_zarrops.kernels.backends import Backend, is_loaded

_ENOUGH, _ENOUGH_IF_REPEATED = 512, 4
"""The work that repays loading, as multiples of ``min-compile-size``."""


@dataclass
class _Ledger:
    """What this process has done on the generic back end, in jobs that could have used the other.

    It lasts as long as the kernels that it stands in for. A race between threads only delays their loading.
    """

    work_bytes: float = 0
    tasks: set[str] = field(default_factory=set)


_ledger = _Ledger()


@dataclass(frozen=True)
class Workload:
    """What a task knows of its job, to choose a back end by."""

    size_bytes: float = 0
    """NaN if it is unknown."""
    min_compile_bytes: int = 1
    is_on_cluster: bool = False
    """There a process cannot tell how much of the job will come its way."""
    weight: int = 1
    """How many times longer stock takes over a byte of it than over a byte of a plain sum."""
    job: str = ""
    """See ``Settings.job``."""

    @classmethod
    def of(cls, size_bytes: float, settings: Settings, weight: int = 1) -> "Workload":
        return cls(
            size_bytes, settings.min_compile_bytes, settings.is_on_cluster, weight, settings.job
        )

    @property
    def best_backend(self) -> Backend:
        """The job's back end once the kernels are loaded. A small job never needs them."""
        return Backend.GENERIC if self.size_bytes < self.min_compile_bytes else Backend.COMPILED

    def choose_backend(self, task_bytes: float = 0, identity: object = None) -> Backend:
        """Return a task's back end. If that is the generic one, enter its share of the job in the ledger.

        The ``identity`` tells the task from the job's others. One that comes again is not part of a
        first run, and is likely to come many more times.
        """
        if is_loaded() or not self.best_backend.is_compiled:
            return self.best_backend
        is_foreseen = not (self.is_on_cluster or isnan(self.size_bytes))
        foreseen = self.weight * self.size_bytes if is_foreseen else 0
        name = tokenize(self.job, identity) if identity else None
        enough = _ENOUGH_IF_REPEATED if name in _ledger.tasks else _ENOUGH
        if max(foreseen, _ledger.work_bytes) >= enough * self.min_compile_bytes:
            return Backend.COMPILED
        _ledger.work_bytes += self.weight * task_bytes
        if name:
            _ledger.tasks.add(name)
        return Backend.GENERIC
