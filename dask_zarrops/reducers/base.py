"""The interfaces of a reducer and of a statistic."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import Block, HostArray, flattened

State = TypeVar("State")
Compact = TypeVar("Compact")


class Reducer(ABC, Generic[State, Compact]):
    """A reduction into cells that does not depend on the order of the values.

    A compact state is small, can be pickled and is never changed again. That of no values is valid.
    """

    takes_weights: ClassVar[bool] = True
    """If so, one value with a count can stand for many."""
    prefers_tables: ClassVar[bool] = False
    """Whether it is faster to count 8- and 16-bit values first, and give it each only once."""
    needs_places: ClassVar[bool] = False
    """Whether it must be told where each batch lies."""
    is_vectorised: ClassVar[bool] = False
    """Whether it takes in 8- and 16-bit integers many times faster than they can be counted."""
    fits_a_program: ClassVar[bool] = False
    """Whether it only calls the kernels that a program has: see ``kernels.cpu.programs``."""

    @property
    def depends_on_order(self) -> bool:
        """Whether the last bits of its result depend on the order in which it takes the values."""
        return False

    @property
    def class_ends(self) -> HostArray | None:
        """Which 8- or 16-bit values it need not tell apart; see ``Kernels.ValueTable``."""
        return None

    @abstractmethod
    def start(self, cells: int) -> State: ...

    @abstractmethod
    def update(self, state: State, batch: Batch) -> None: ...

    @abstractmethod
    def compact(self, state: State) -> Compact:
        """The state as it is handed to other tasks."""

    @abstractmethod
    def combine(self, states: Sequence[Compact]) -> Compact: ...

    @abstractmethod
    def nbytes(self, cells: int) -> int: ...


class DenseReducer(Reducer[State, State]):
    """A reducer whose state is compact already."""

    def compact(self, state: State) -> State:
        return state


AnyReducer: TypeAlias = Reducer[Any, Any]
Reducers: TypeAlias = tuple[AnyReducer, ...]
"""Those of one pass, no two of one class. A pass that has none reads nothing."""


@dataclass(frozen=True, eq=False)
class Partial:
    """What a pass has found so far in one tile of cells."""

    seen: int = 0
    """The elements met, with those that were missing."""
    states: Mapping[type, object] = field(default_factory=dict)

    def of(self, kind: type[Reducer[Any, Compact]]) -> Compact:
        return self.states[kind]  # type: ignore[return-value]

    def has(self, kind: type[AnyReducer]) -> bool:
        return kind in self.states


def combined(reducers: Reducers, partials: Sequence[Partial]) -> Partial:
    states = {type(r): r.combine([partial.of(type(r)) for partial in partials]) for r in reducers}
    return Partial(sum(partial.seen for partial in partials), states)


class Extent(NamedTuple):
    ends: HostArray
    """The least and greatest value that is not NaN. Empty if there is none."""
    has_nan: bool


Extents: TypeAlias = tuple[Extent, ...]
"""Of each column, over all cells."""


@dataclass(frozen=True, eq=False)
class Progress:
    """All that is known of one tile after some passes."""

    cells: int
    passes: tuple[Partial, ...]
    extents: Extents
    """Over every tile, after the first pass. Empty unless the statistic asked."""
    backend: Backend

    def __post_init__(self) -> None:
        if len({partial.seen for partial in self.passes if partial.states}) > 1:
            raise data_changed()

    def of(self, kind: type[Reducer[Any, Compact]]) -> Compact:
        """Return a reducer's state from the first pass that had one of its kind."""
        return next(partial.of(kind) for partial in self.passes if partial.has(kind))

    def has(self, kind: type[AnyReducer]) -> bool:
        return any(partial.has(kind) for partial in self.passes)


VALUES = "values"


class Result(NamedTuple):
    fields: Mapping[str, HostArray]
    """Each with the cells first. A statistic that has only one calls it VALUES."""
    edges: tuple[HostArray, ...] = ()
    labels: HostArray | None = None
    """If the statistic found groups by itself: the fields have all the cells of each in turn."""


class Statistic(ABC):
    """What the functions and the hook both ask of a scan: its reducers, and what to make of them."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A word for the tasks' names."""

    @property
    def passes(self) -> int:
        """The most that it can need."""
        return 1

    @property
    def finds_labels(self) -> bool:
        """Whether it tells groups apart by itself, and need not be run for each."""
        return False

    @property
    def needs_extents(self) -> bool:
        """Whether it must know the range of all the values, as a histogram with no range does."""
        return False

    @property
    def depends_on_order(self) -> bool:
        """Whether the last bits of its result depend on the order in which it takes the values."""
        return any(reducer.depends_on_order for reducer in self.first())

    @property
    def held_bytes(self) -> int:
        """If the state is the values themselves, its size for each element; otherwise 0.

        Merging such states makes them no smaller.
        """
        return 0

    most_members: int = 0
    """If it holds the values of numbered groups that are alike in size: the most that one has in a cell.

    A task may then take only some of the groups.
    """

    @abstractmethod
    def first(self) -> Reducers:
        """The reducers of the first pass."""

    def extents_in(self, first: Partial) -> Extents:
        """One tile's share of ``Progress.extents``."""
        return ()

    def following(self, progress: Progress) -> Reducers:
        """The reducers of the next pass; none if the result is known already."""
        return ()

    @abstractmethod
    def result(self, progress: Progress) -> Result: ...

    def nbytes(self, cells: int) -> int:
        """The memory for a tile's state, in the pass that needs most."""
        return sum(reducer.nbytes(cells) for reducer in self.first())


def data_changed() -> DataChangedError:
    return DataChangedError(
        "the data changed between two passes over it: it is being written to, or its graph gives "
        "other values each time it is computed; persist it or save it first"
    )


def valid_values(batch: Batch, array: Block) -> Block:
    """One of a batch's arrays, flat and without what is missing; see ``Kernels.compress``."""
    flat = batch.flat(array)
    if batch.where is None:
        return flat
    return batch.backend.kernels_for(flat).compress(flat, batch.flat(batch.where))


class Row(NamedTuple):
    cell: int
    values: Block
    weights: Block | None


def rows_of(batch: Batch) -> Iterator[Row]:
    """The values of each cell that has any. Only for cells so large that a loop costs nothing."""
    targets, compress = batch.targets, batch.kernels.compress
    if batch.is_plain and targets.size == 1:
        yield Row(targets.first, flattened(batch.values), None)
        return
    cells = targets.numbers().ravel().tolist()
    values, weights, where = (
        None if array is None else batch.by_cell(array)
        for array in (batch.values, batch.weights, batch.where)
    )

    def valid(rows: Block, number: int) -> Block:
        return rows[number] if where is None else compress(rows[number], where[number])

    for number, cell in enumerate(cells):
        if (row := valid(values, number)).size:
            yield Row(cell, row, None if weights is None else valid(weights, number))


def added(arrays: Sequence[HostArray]) -> HostArray:
    total = arrays[0] + arrays[1] if len(arrays) > 1 else arrays[0]
    for array in arrays[2:]:
        total += array
    return total
