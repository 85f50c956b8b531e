"""Fusing the expressions of the ``dask-array`` package, which never calls the hook.

Each part of an expression that we know is said again with Dask's own arrays, so that the same rules
and the same cost model apply. If a scan comes of it, the finished graph takes that part's place.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask._expr import Expr
from dask.array import reductions
from dask.array.core import Array, elemwise
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

from dask_zarrops.config import current_settings
from dask_zarrops.frontends.graph.hook import for_this_computation, optimize_keeping_annotations
from dask_zarrops.frontends.graph.rewriting.rules import rewritten, worth_a_look
from dask_zarrops.frontends.graph.tasks import is_from
from dask_zarrops.planner.sharing import connected

logger = logging.getLogger("dask_zarrops")
TESTED_VERSIONS = ("0.7.1",)
_REDUCTIONS = {
    *("Sum", "Prod", "Min", "Max", "Any", "All", "Mean", "Var"),
    *("NanSum", "NanProd", "NanMin", "NanMax", "NanMean", "NanVar"),
}
_stock_simplify = Expr.simplify


def install() -> None:
    """Every computation of expressions starts by simplifying all its results together."""
    Expr.simplify = _simplify


def uninstall() -> None:
    if Expr.simplify is _simplify:
        Expr.simplify = _stock_simplify


def is_tested() -> bool:
    """Whether dask-array is imported, in a version whose expressions we know."""
    return getattr(sys.modules.get("dask_array"), "__version__", None) in TESTED_VERSIONS


def kind_of(expression: object) -> str | None:
    """Return the name of the class of one of dask-array's expressions, or else None."""
    is_theirs = isinstance(expression, Expr) and type(expression).__module__.startswith(
        "dask_array."
    )
    return type(expression).__name__ if is_theirs else None


def expressions_of(collection: Any) -> list[Expr]:
    """Return those behind an array of dask-array's or an xarray object of them, if we know its version."""
    if not is_tested() or isinstance(collection, Delayed):
        return []
    if hasattr(collection, "__dask_exprs__"):
        return [root for root in collection.__dask_exprs__() or () if kind_of(root)]
    return [collection.expr] if kind_of(getattr(collection, "expr", None)) else []


class Translator:
    """Gives Dask's own array for an expression, with the same values, dtype and chunks."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array | None] = {}
        self.unknown: list[str] = []
        """The kinds of the expressions that it does not know, though it knows their inputs."""

    def array_for(self, expression: Any) -> Array | None:
        """Return None if any part of it is unknown."""
        if expression._name not in self._arrays:
            self._arrays[expression._name] = self._translated(expression)
        return self._arrays[expression._name]

    def largest_parts(self, root: Expr) -> Iterator[tuple[Any, Array]]:
        """Yield each known expression that is a result, or that an unknown one takes."""
        seen, pending = set(), [root]
        while pending:
            if (expression := pending.pop())._name in seen:
                continue
            seen.add(expression._name)
            if (array := self.array_for(expression)) is None:
                pending += expression.dependencies()
            else:
                yield expression, array

    def _translated(self, expression: Any) -> Array | None:
        kind, source = kind_of(expression), expression
        if kind == "Sum" and kind_of(expression.array) == "HistogramBinned":
            kind, source = "Histogram", expression.array
        inputs = [self.array_for(below) for below in source.dependencies()]
        if kind is None or any(array is None for array in inputs):
            return None
        rule = _reduced if kind in _REDUCTIONS else _RULES.get(kind)
        array = rule and rule(expression, *inputs)
        if array is None or (array.dtype, array.shape) != (expression.dtype, expression.shape):
            self.unknown.append(kind)
            return None
        return array if array.chunks == expression.chunks else array.rechunk(expression.chunks)


def _read(read: Any) -> Array | None:
    is_sliced = read.operand("getitem") is None or is_from(
        read.operand("getitem"), "dask_array._core_utils", "getter_inline"
    )
    if read.operand("_region") or not is_sliced:
        return None
    options = {name: read.operand(name) for name in ("lock", "asarray", "fancy")}
    name = f"array-{tokenize(read._name)}"
    return da.from_array(read.operand("array"), read.chunks, name, meta=read._meta, **options)


def _stepped(step: Any, *inputs: Array) -> Array | None:
    if step.operand("where") is not True or step.operand("out") is not None:
        return None
    function, options = step.operand("op"), step.operand("_user_kwargs") or {}
    if is_from(function, "dask_array._chunk", "astype") and options.keys() == {"astype_dtype"}:
        return inputs[0].astype(options["astype_dtype"])
    if is_from(function, "dask_array.reductions._common", "_sqrt"):
        function = reductions._sqrt
    arrays, operands = iter(inputs), step.operands[len(step._parameters) :]
    arguments = (next(arrays) if isinstance(operand, Expr) else operand for operand in operands)
    return None if options else elemwise(function, *arguments, dtype=step.operand("dtype"))


def _reduced(reduction: Any, array: Array, *weights: Array) -> Array | None:
    name = type(reduction).__name__.lower()
    merging = getattr(reduction.operand("aggregate"), "keywords", {})
    if weights or merging.get("order", 2) != 2:
        return None
    options = {"ddof": merging.get("ddof", 0)} if name.endswith("var") else {}
    if not name.endswith(("min", "max", "any", "all")):
        options["dtype"] = reduction.operand("dtype")
    axis, keepdims = reduction.operand("axis"), reduction.operand("keepdims")
    return getattr(da, name)(array, axis=axis, keepdims=keepdims, **options)


def _histogram(total: Any, array: Array, *weights: Array) -> Array | None:
    """It is the sum of each block's counts. Edges that are lazy would be among the inputs too."""
    binned = total.array
    edges = binned.operand("bins")
    if not isinstance(edges, np.ndarray) or len(weights) != (binned.weights is not None):
        return None
    return da.histogram(array, edges, weights=next(iter(weights), None))[0]


def _filled(value: Any, filler: Any) -> Array:
    return da.full(filler.shape, value, dtype=filler.dtype, chunks=filler.chunks)


_RULES: dict[str, Callable[..., Array | None]] = {
    "FromArray": _read,
    "Elemwise": _stepped,
    "Histogram": _histogram,
    "SliceSlicesIntegers": lambda step, array: array[step.index],
    "Shuffle": lambda step, array: da.take(array, np.concatenate(step.indexer), step.axis),
    "Transpose": lambda step, array: array.transpose(step.axes),
    "Rechunk": lambda step, array: array,
    "ExpandDims": lambda step, array: da.expand_dims(array, step.axes),
    "BroadcastTo": lambda step, array: da.broadcast_to(array, step.shape, step.chunks),
    "Concatenate": lambda step, *arrays: da.concatenate(arrays, step.axis),
    "Stack": lambda step, *arrays: da.stack(arrays, step.axis),
    "Zeros": lambda step: _filled(0, step),
    "Ones": lambda step: _filled(1, step),
    "Full": lambda step: _filled(step.kwargs["fill_value"], step),
}


def _simplify(root: Expr) -> Expr:
    try:
        if is_tested() and _may_gain(root):
            root = _with_parts(root, _fused_parts(root))
    except Exception:  # The expression is still right as it was.
        logger.warning("dask-zarrops left an expression as it was", exc_info=True)
    return _stock_simplify(root)


def _may_gain(root: Expr) -> bool:
    """Whether an expression has a reduction, and reads anything but NumPy's arrays."""
    kinds = [(kind_of(below), below) for below in root.walk()]
    arrays = (below.operand("array") for kind, below in kinds if kind == "FromArray")
    is_stored = not all(isinstance(array, np.ndarray) for array in arrays)
    return is_stored and any(kind in _REDUCTIONS for kind, _ in kinds)


def _fused_parts(root: Expr) -> dict[str, Expr]:
    """Return a finished graph for each part that has a scan, or shares a step with one that has.

    The parts are rewritten together, and as blocks that something unknown will take.
    """
    parts = list(Translator().largest_parts(root))
    graph = HighLevelGraph.merge(*(array.dask for _, array in parts))
    if not worth_a_look(graph):
        return {}
    all_keys = [array.__dask_keys__() for _, array in parts]
    settings = for_this_computation(current_settings(), graph, all_keys)
    rewrite = rewritten(graph, all_keys, settings)
    from_graph, finished = sys.modules["dask_array.core"].from_graph, rewrite.draft.finished()
    replacements = {}
    for group in connected((part, list(part[1].dask.layers)) for part in parts):
        layers = {name for _, array in group for name in array.dask.layers}
        if layers.isdisjoint(rewrite.decisions.fusions):
            continue
        keys = [list(flatten(array.__dask_keys__())) for _, array in group]
        tasks = ensure_dict(optimize_keeping_annotations(finished, keys))
        for (expression, array), block_keys in zip(group, keys):
            name = f"zarr-fused-{tokenize(expression._name, root._name, repr(settings))}"
            meta = expression._meta
            replacements[expression._name] = from_graph(
                tasks, meta, array.chunks, block_keys, name
            ).expr
    return replacements


def _with_parts(expression: Expr, known: dict[str, Expr]) -> Expr:
    """Return an expression with some parts replaced, by name. What it rebuilds is added to those."""
    if known and expression._name not in known:
        operands = [
            _with_parts(o, known) if isinstance(o, Expr) else o for o in expression.operands
        ]
        is_same = all(new is old for new, old in zip(operands, expression.operands))
        known[expression._name] = expression if is_same else type(expression)(*operands)
    return known.get(expression._name, expression)
