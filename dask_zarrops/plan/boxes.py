"""Boxes of an array: a range of consecutive positions along each axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from dask_zarrops.storage.grid import Region


class Boxed(Protocol):
    @property
    def box(self) -> Region: ...


Item = TypeVar("Item", bound=Boxed)


@dataclass(frozen=True)
class BoxTree(Generic[Item]):
    """Bounding boxes in a tree. Items that follow each other lie together, so the boxes are tight."""

    bounds: Region
    halves: tuple["BoxTree[Item]", ...]
    items: tuple[Item, ...]

    @classmethod
    def of(cls, items: Sequence[Item]) -> "BoxTree[Item]":
        if len(items) < 2:
            return cls(items[0].box if items else (), (), tuple(items))
        one, two = cls.of(items[: len(items) // 2]), cls.of(items[len(items) // 2 :])
        pairs = zip(one.bounds, two.bounds)
        bounds = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
        return cls(bounds, (one, two), ())

    def meeting(self, box: Region) -> Iterator[Item]:
        waiting = [self] if all(box) else []
        while waiting:
            node = waiting.pop()
            for ours, theirs in zip(box, node.bounds):
                if ours.stop <= theirs.start or ours.start >= theirs.stop:
                    break
            else:
                yield from node.items
                waiting += node.halves[::-1]


def intersection(one: Region, other: Region) -> Region:
    return tuple([range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other)])


def relative(box: Region, outer: Region) -> Region:
    """Return a box counted from the outer box's corner."""
    return tuple([range(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer)])


def placed(box: Region, outer: Region) -> Region:
    """The reverse of ``relative``."""
    return tuple([range(a.start + b.start, a.stop + b.start) for a, b in zip(box, outer)])


def slices_of(box: Region) -> tuple[slice, ...]:
    return tuple([slice(span.start, span.stop, span.step) for span in box])
