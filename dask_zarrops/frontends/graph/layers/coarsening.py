"""Recognising coarsenings: ``da.coarsen``, and xarray's, which is a reshape and a reduction."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from dask.array import chunk
from dask.highlevelgraph import Layer
from dask.utils import apply

from dask_zarrops.frontends.graph.layers.trees import KINDS, MERGES, Tree, check_options
from dask_zarrops.frontends.graph.tasks import Unfusable, first_call, is_lazy, reference, unknown
from dask_zarrops.kernels.blocks import DType, Shape
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.extremes import Extreme, Greatest, Least
from dask_zarrops.reducers.sums import Mean, Sum

Kind: TypeAlias = Literal["mean", "sum", "min", "max"]

_REDUCTIONS: dict[object, tuple[Kind, bool]] = {
    np.mean: ("mean", False),
    np.nanmean: ("mean", True),
    np.sum: ("sum", False),
    np.nansum: ("sum", True),
    np.min: ("min", False),
    np.amin: ("min", False),
    np.nanmin: ("min", True),
    np.max: ("max", False),
    np.amax: ("max", False),
    np.nanmax: ("max", True),
}


class WindowReduction(NamedTuple):
    """The NumPy function that stock applies to each window."""

    kind: Kind
    skipna: bool
    dtype: DType | None = None
    """The result's dtype, or None for NumPy's default."""

    def statistic_for(self, values: DType, size: int) -> Statistic | None:
        """Return the statistic for windows of ``size`` values, or None if NumPy's result may differ."""
        if not _is_plain(values):
            return None
        if self.kind in ("min", "max"):
            return Extreme((Least if self.kind == "min" else Greatest)(values, self.skipna))
        dtype = self.dtype or getattr(np, self.kind)(np.zeros(1, values)).dtype
        adds_integers = self.kind == "sum" and dtype.kind in "iu" and values.kind != "f"
        if not (_is_plain(dtype) and (dtype.kind == "f" or adds_integers)):
            return None
        return (
            Sum(dtype, self.skipna)
            if self.kind == "sum"
            else Mean(dtype, self.skipna, values, most_values=size)
        )


def _is_plain(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


class Coarsening(NamedTuple):
    source: str
    reduction: WindowReduction
    factors: Shape
    trims: bool
    stock: Callable[[Any], Any]
    """What Dask does with a block."""


def is_coarsening(name: object) -> bool:
    """Whether the layer's name suggests a coarsening. The tasks are checked later."""
    return isinstance(name, str) and name.startswith("coarsen-")


def coarsening_in(name: str, layer: Layer) -> Coarsening:
    """Check that a layer coarsens each block of one array in the same way, and return how."""
    function, arguments = first_call(layer)
    if function is not apply or len(arguments) != 3 or arguments[0] is not chunk.coarsen:
        raise unknown(name)
    _, (reduction, first, axes, trims), options = arguments
    known = next((entry for listed, entry in _REDUCTIONS.items() if listed is reduction), None)
    if not known or options.keys() - {"dtype"} or any(map(is_lazy, options.values())):
        raise Unfusable("only mean, sum, min and max are fused, with no option but dtype")
    if reference(first) is None or len(first) < 2 or (options and known[0] in ("min", "max")):
        raise unknown(name)
    source, dimensions = first[0], range(len(first) - 1)
    factors = tuple(axes.get(axis, 1) for axis in dimensions)
    if not (
        axes.keys() <= {*dimensions}
        and all(isinstance(n, int | np.integer) and n > 0 for n in factors)
    ):
        raise Unfusable("its axes and factors are not all plain counts")
    for key, node in layer.items():
        if node != (apply, chunk.coarsen, [reduction, (source, *key[1:]), axes, trims], options):
            raise unknown(name)
    dtype = None if options.get("dtype") is None else np.dtype(options["dtype"])
    stock = partial(chunk.coarsen, reduction, axes=dict(axes), trim_excess=trims, **options)
    return Coarsening(
        source, WindowReduction(*known, dtype), tuple(map(int, factors)), bool(trims), stock
    )


def reduction_within_blocks(name: str, tree: Tree, counts: Shape) -> WindowReduction:
    """Check that a tree takes a mean, a sum or an extreme along axes that each have one block."""
    check_options(tree)
    function = tree.first.function
    is_within_blocks = len(tree.levels) == 1 and all(counts[axis] == 1 for axis in tree.axes)
    if function not in KINDS or not is_within_blocks or tree.keepdims or not tree.kept:
        raise unknown(name)
    tree.check(MERGES[function], counts)
    kind, _ = KINDS[function]
    if kind == "var" or function in (chunk.any, chunk.all):
        raise unknown(name)
    dtype = np.dtype(tree.first.keywords["dtype"]) if "dtype" in tree.first.keywords else None
    return WindowReduction(kind, tree.skips_nan, dtype)
