"""Cutting a block into strips, which are boxes of it that fit the cache."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import TypeAlias

from dask_zarrops.kernels.blocks import Shape

Strip: TypeAlias = tuple[range, ...]

_MIN_RUN = 8192
_MAX_ROWS = 16
"""A deeper strip would gain little, and is less likely to lie in one piece, which spares a copy."""


def strips(shape: Shape, varying: Shape, size: int) -> Iterator[Strip]:
    """Return near-equal boxes that each hold up to ``size`` elements of the shape ``varying``.

    That is the shape itself, but with length 1 where the values only repeat. Those axes are not cut.
    """
    spans: list[list[range]] = []
    for axis, length in enumerate(shape):
        step = max(1, size // max(1, prod(varying[axis + 1 :]))) if varying[axis] > 1 else length
        count = -(-length // max(1, step))
        spans.append([range(length * n // count, length * (n + 1) // count) for n in range(count)])
    return product(*spans)


def deep_strips(shape: Shape, varying: Shape, size: int, leading: int) -> Iterator[Strip]:
    """Return strips that each take several positions along the first ``leading`` axes.

    Each of those positions is a row, and a run is what a strip takes of one row.
    """
    rows = min(prod(varying[:leading]), _MAX_ROWS)
    run = min(prod(varying[leading:]), max(_MIN_RUN, size // rows))
    outer = [*strips(shape[:leading], varying[:leading], max(1, size // run))]
    return (a + b for b in strips(shape[leading:], varying[leading:], run) for a in outer)
