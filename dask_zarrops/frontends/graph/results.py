"""The collections that the public functions return."""

import inspect
from collections.abc import Callable, Sequence, Set
from importlib import import_module
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask._expr import Expr
from dask._task_spec import Alias, Task, TaskRef
from dask.array.core import Array, finalize
from dask.array.optimization import optimize as stock_optimize
from dask.base import collections_to_expr, is_dask_collection, tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from dask_zarrops.config import Settings
from dask_zarrops.frontends.dask_array import Translator, is_tested
from dask_zarrops.frontends.graph.hook import Hook, fused, optimize_keeping_annotations
from dask_zarrops.frontends.graph.rewriting.rules import worth_a_look
from dask_zarrops.kernels.blocks import DType


class _StockKeepingAnnotations:
    """Equal to the stock optimiser, because ``dask.compute`` groups collections by optimiser and
    returns the results out of order when two groups are interleaved."""

    def __call__(self, dsk: Any, keys: Any, **kwargs: Any) -> Any:
        return optimize_keeping_annotations(dsk, keys, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is stock_optimize or isinstance(other, _StockKeepingAnnotations)

    def __hash__(self) -> int:
        return hash(stock_optimize)


def _array_optimizer(_: object) -> Callable[..., Any]:
    configured = Array.__dask_optimize__
    return _StockKeepingAnnotations() if configured is stock_optimize else configured


def _neighbour(collection: Delayed) -> Any:
    """A collection next to this one in ``dask.compute``, or None; an array if possible.

    Dask returns results in the order of their optimisers' groups, so a collection keeps its place
    only by joining a neighbour's. It asks without saying who those are, hence the look at its frame.
    """
    frame = inspect.currentframe()
    for _ in range(4):
        frame = frame and frame.f_back
        if frame and frame.f_code is collections_to_expr.__code__:
            break
    else:
        return None
    collections = frame.f_locals["collections"]
    place = next((i for i, other in enumerate(collections) if other is collection), 0)
    sides = reversed(collections[:place]), collections[place + 1 :]
    nearest = (next((c for c in side if not isinstance(c, ArrayDelayed)), None) for side in sides)
    found = [other for other in nearest if other is not None]
    return min(found, key=lambda other: not isinstance(other, Array), default=None)


def _neighbours_optimizer(collection: Delayed) -> Callable[..., Any] | None:
    if (other := _neighbour(collection)) is None or isinstance(other, Array):
        return _array_optimizer(collection)
    return getattr(other, "__dask_optimize__", None) if _has_graph(other) else None


def _has_graph(collection: Any) -> bool:
    return isinstance(collection, Delayed) or not isinstance(
        getattr(collection, "expr", None), Expr
    )


class ArrayDelayed(Delayed):
    """A Delayed that is optimised together with dask arrays, so that it can share their reads."""

    __slots__ = ()
    __dask_optimize__ = property(_neighbours_optimizer)

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Dask 2025.4 groups by this too. An array's leaves anything but a sequence as it is."""
        is_among_arrays = isinstance(_neighbour(self), Array)
        return (finalize, ()) if is_among_arrays else super().__dask_postcompute__()


class _Fused(Delayed):
    """A Delayed that our hook optimises, even while the plugin is off."""

    __slots__ = ()

    @property
    def __dask_optimize__(self) -> Hook:
        configured = Array.__dask_optimize__
        if isinstance(configured, Hook):
            return configured
        return Hook(None if configured is stock_optimize else configured)


def compute_fused(key: str, graph: HighLevelGraph) -> Any:
    """Return the value of one key of a graph that one of our functions has made."""
    return _Fused(key, graph).compute()


def with_fused_layers(graph: HighLevelGraph, names: Set[str], settings: Settings) -> HighLevelGraph:
    """Return a graph whose blocks a function takes, rewritten now if no hook will do that later."""
    if not names or isinstance(Array.__dask_optimize__, Hook) or not worth_a_look(graph):
        return graph
    keys = [key for name in names for key in graph.layers[name].get_output_keys() if key[0] == name]
    return fused(graph, keys, settings)


class AnnotatedArray(Array):
    """A result made under ``dask.annotate``."""

    __slots__ = ()
    __dask_optimize__ = property(_array_optimizer)


def lazy_array(
    graph: HighLevelGraph, name: str, chunks: Sequence[Sequence[float]], dtype: DType
) -> Array:
    kind = AnnotatedArray if dask.get_annotations() else Array
    return as_users_array(
        kind(graph, name, tuple(chunks), meta=np.empty((0,) * len(chunks), dtype))
    )


def field_array(result: Delayed, field: str, shape: Sequence[int], dtype: DType) -> Array:
    """Return an attribute of a lazy result, as an array of one block."""
    name = f"zarr-{field}-{tokenize(result.key, field)}"
    key = (name, *[0] * len(shape))
    tasks = {key: Task(key, _field_of, TaskRef(result.key), field, dtype)}
    graph = HighLevelGraph.from_collections(name, tasks, [result])
    return lazy_array(graph, name, [(length,) for length in shape], dtype)


def _field_of(result: object, field: str, dtype: DType) -> Any:
    return np.asarray(getattr(result, field), dtype)


def made_from(
    word: str, function: Callable[..., Any], results: Sequence[Delayed], settings: Settings
) -> Delayed:
    """Return a function of some lazy results, which share their reads even while the plugin is off."""
    name = f"zarr-{word}-{tokenize(function, [result.key for result in results])}"
    task = Task(name, function, *(TaskRef(result.key) for result in results))
    graph = HighLevelGraph.from_collections(name, {name: task}, results)
    is_hooked = isinstance(Array.__dask_optimize__, Hook)
    return ArrayDelayed(name, graph if is_hooked else fused(graph, [name], settings))


def as_users_array(array: Array) -> Array:
    """In Dask's expression mode, ``dask.array.Array`` is another class."""
    if da.Array is Array:
        return array
    from_graph = import_module("dask.array._array_expr._collection").from_graph
    keys = list(flatten(array.__dask_keys__()))
    tasks = dict(array.__dask_graph__())
    return from_graph(tasks, array._meta, array.chunks, keys, key_split(array.name))


def as_graph_array(value: Any) -> Array | None:
    """A dask array, or one of Dask's expression mode or of dask-array, as the first."""
    if isinstance(value, Array):
        return value
    if not (is_dask_collection(value) and all(hasattr(value, n) for n in ("expr", "numblocks"))):
        return None
    if is_tested() and (array := Translator().array_for(value.expr)) is not None:
        return array
    name, tasks = f"array-{tokenize(value)}", dict(value.__dask_graph__())
    for key in flatten(value.__dask_keys__()):
        tasks[name, *key[1:]] = Alias((name, *key[1:]), key)
    return Array(tasks, name, value.chunks, meta=value._meta)
