"""The interface of a reducer, and running several as one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask_zarrops.kernels.blocks import Block, HostArray


class Reducer(ABC):
    """A statistic that does not depend on the order of the values.

    ``update`` may change the state in place. A sealed state is small, can be pickled and is never
    changed again. The sealed state of no values at all must be valid.
    """

    @abstractmethod
    def start(self) -> Any: ...

    @abstractmethod
    def update(self, state: Any, values: Block) -> Any:
        """Take in a flat, non-empty block of 32- or 64-bit values, on the host or a device."""

    @abstractmethod
    def update_repeated(self, state: Any, values: HostArray, repeats: HostArray) -> Any:
        """Take in values of any real dtype, each many times: a table, or an absent chunk."""

    def seal(self, state: Any) -> Any:
        return state

    @abstractmethod
    def merge(self, states: Sequence[Any]) -> Any:
        """One sealed state from several."""

    def state_bytes(self, count: int) -> int:
        """About how much memory the state takes after this many values."""
        return 256


class RowReducer(Reducer):
    """A reducer of several arrays side by side: ``update`` takes a list of blocks of any dtype."""

    def update_repeated(self, state: Any, values: HostArray, repeats: HostArray) -> Any:
        raise TypeError("rows of several arrays are never tabulated")


@dataclass(frozen=True, eq=False)
class Several(Reducer):
    """Its state holds one state for each member, or None for a member that is None."""

    members: tuple[Reducer | None, ...]

    def start(self) -> list[Any]:
        return [member and member.start() for member in self.members]

    def update(self, state: list[Any], values: Block) -> list[Any]:
        return [m and m.update(s, values) for m, s in zip(self.members, state)]

    def update_repeated(self, state: list[Any], values: HostArray, repeats: HostArray) -> list[Any]:
        return [m and m.update_repeated(s, values, repeats) for m, s in zip(self.members, state)]

    def seal(self, state: list[Any]) -> list[Any]:
        return [member and member.seal(s) for member, s in zip(self.members, state)]

    def merge(self, states: Sequence[list[Any]]) -> list[Any]:
        return [
            member and member.merge(column) for member, column in zip(self.members, zip(*states))
        ]

    def state_bytes(self, count: int) -> int:
        return sum(member.state_bytes(count) for member in self.members if member)
