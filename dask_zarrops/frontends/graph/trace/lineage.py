"""What a layer's array is made of."""

from dataclasses import dataclass

from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView

UNKNOWN_SIZE = -1


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a layer's array is made of: a view of its values, and its chunks."""

    view: ArrayView
    chunks: Chunks
    reorderings: tuple[object, ...] = ()
    """Reshapes and masks since the view. With none, the view is the array, place for place;
    otherwise it only has the same values. Two arrays with equal reorderings still line up."""
    selection: tuple[ArrayView, ...] = ()
    """The masks among the reorderings."""
    reads: frozenset[str] = frozenset()
    """The layers that read what the view reads, except small arrays that are broadcast."""
    reason: str = "it does not come from a Zarr array"
    """Why it cannot be fused, if ``reads`` is empty."""

    @property
    def block_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))
