"""Recognising rolling windows: Dask's reductions of ``sliding_window_view``, and bottleneck's."""

import inspect
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.frontends.graph.layers.trees import KINDS, Tree, unrecognised
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Unfusable,
    consumers_in,
    descendants,
    is_from,
)
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.kernels.rolling import RollingKind, RollingStatistic

_MOVING: dict[str, RollingKind] = {
    "move_sum": "sum",
    "move_mean": "mean",
    "move_var": "var",
    "move_std": "var",
    "move_min": "min",
    "move_max": "max",
}


def rolling_layers(graph: HighLevelGraph) -> set[str]:
    """Return the layers that, by their names and kinds alone, end a reduction of sliding windows."""
    windows = [name for name in graph.layers if str(name).startswith("sliding_window_view-")]
    if not windows:
        return set()
    consumers = consumers_in(graph.dependencies)
    by_block = {
        n: users for n, users in consumers.items() if type(graph.layers.get(n)) is Blockwise
    }
    return {name for name in descendants(by_block, windows) if "-aggregate-" in str(name)}


def statistic_of_tree(tree: Tree, length: int, values: DType) -> RollingStatistic:
    if tree.first.function not in KINDS:
        raise unrecognised()
    kind, _ = KINDS[tree.first.function]
    dtype = values if kind in ("min", "max") else np.dtype(tree.first.keywords["dtype"])
    is_exact = kind not in ("mean", "var") and dtype.kind in "iu" and values.kind in "biu"
    if not (is_exact or dtype in (np.float32, np.float64)) or values.kind not in "biuf":
        raise Unfusable(f"its rolling {kind} of {values} accumulates in {dtype}")
    skipna = tree.skips_nan and values.kind == "f"
    min_count = int(skipna and kind in ("min", "max"))
    return RollingStatistic(
        kind, length, dtype, skipna, min_count, tree.last.keywords.get("ddof", 0)
    )


def moving_name(call: Invocation) -> str | None:
    """Return the name of the function of bottleneck's that a call runs on each block, if any."""
    function: Any = call.function
    if getattr(function, "__qualname__", "") == "dask_rolling_wrapper.<locals>.moving_block":
        function = inspect.getclosurevars(function).nonlocals.get("moving_func")
    return next((name for name in _MOVING if is_from(function, "bottleneck", name)), None)


def statistic_of_bottleneck(name: str, options: dict[str, Any], values: DType) -> RollingStatistic:
    """Return the statistic of one of bottleneck's functions. For ``move_std`` it is the variance."""
    length = options.get("window")
    least = length if options.get("min_count") is None else options["min_count"]
    is_known = options.keys() <= {"window", "min_count", "axis", "ddof"}
    if not (
        is_known and isinstance(length, int) and isinstance(least, int) and 0 < least <= length
    ):
        raise Unfusable(f"{name} has options that are not reproduced")
    if values.kind not in "biu" and values not in (np.float32, np.float64):
        raise Unfusable(f"its values are {values}")
    dtype, ddof = values if values.kind == "f" else np.dtype(float), options.get("ddof", 0)
    return RollingStatistic(_MOVING[name], length, dtype, True, max(least, ddof + 1), ddof)
