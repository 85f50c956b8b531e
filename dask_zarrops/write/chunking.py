"""``chunks`` and ``shards`` as users give them: one size, a tuple, or sizes by dimension name."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

from dask_zarrops.kernels.blocks import Shape

Names: TypeAlias = tuple[str | None, ...]
"""One for each axis."""

WHOLE = -1


def is_by_name(sizes: Any) -> bool:
    """zarr takes a dict for ``shards`` too, in which ``shape`` is a tuple."""
    return isinstance(sizes, Mapping) and not isinstance(sizes.get("shape"), tuple | list)


def check_names(argument: str, sizes: Mapping[str, Any], names: Iterable[str | None]) -> None:
    known = sorted(set(filter(None, names)))
    for name, size in sizes.items():
        if name not in known:
            raise ValueError(
                f"{argument}: no array has a dimension named {name!r}; "
                f"the names are: {', '.join(known) or 'none'}"
            )
        if not isinstance(size, Integral) or not (int(size) > 0 or size == WHOLE):
            raise ValueError(
                f"{argument}: the size for {name!r} must be positive, or -1 for the whole "
                f"dimension, not {size!r}"
            )


def spelled_out(sizes: Any, names: Names, shape: Shape, default: Shape) -> Any:
    """A tuple, with ``default`` along the axes that are not named. Anything else is left to zarr."""
    if is_by_name(sizes):
        sizes = [int(sizes.get(name, own)) for name, own in zip(names, default)]
    sizes = (sizes,) * len(shape) if isinstance(sizes, int) else sizes
    if isinstance(sizes, tuple | list) and len(sizes) == len(shape):
        return tuple(max(1, n) if size == WHOLE else size for size, n in zip(sizes, shape))
    return sizes


def shards_for(sizes: Any, names: Names, shape: Shape, chunks: Any, default: Shape) -> Any:
    """As ``spelled_out``, but the lengths that are not given are rounded up to whole chunks."""

    def rounded(lengths: Shape) -> Shape:
        if not (isinstance(chunks, tuple) and len(chunks) == len(lengths)):
            return lengths
        return tuple(-(-max(1, length) // size) * size for length, size in zip(lengths, chunks))

    return spelled_out(sizes, names, rounded(shape), rounded(default))
