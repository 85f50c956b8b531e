"""Recognising ``compute``'s last task, which gathers the blocks of a result."""

from collections.abc import Callable
from typing import Any

from dask._task_spec import List, Task, TaskRef
from dask.array.core import finalize
from dask.highlevelgraph import Layer, MaterializedLayer

from dask_zarrops.frontends.graph.tasks import first_call, items_of, leaves

_OF_A_VARIABLE = "Variable._dask_finalize"
_OF_VARIABLES = ("DataArray._dask_finalize", "Dataset._dask_postcompute")
"""These methods of xarray's take a list with the blocks of each variable."""


def is_gathering(layer: Layer) -> bool:
    """Whether a layer is just that task, for a dask array or for one of xarray's objects."""
    function = _function_of(layer)
    return function is finalize or _is_xarrays(function, (_OF_A_VARIABLE, *_OF_VARIABLES))


def gathered_keys(layer: Layer) -> list[Any]:
    """Return the blocks that a layer joins, if it is that task for a dask array."""
    return leaves(first_call(layer)[1][0]) if _function_of(layer) is finalize else []


def with_wholes(layer: Layer, whole_for: Callable[[list[Any]], Any]) -> Task:
    """Return a gathering's task with one block in place of an array's many, which it then copies.

    ``whole_for`` takes the keys of an array's blocks, and gives the key of that one block or None.
    """
    ((key, task),) = layer.items()

    def in_one_piece(nested_blocks: object) -> object:
        whole = whole_for(leaves(nested_blocks))
        return nested_blocks if whole is None else List(TaskRef(whole))

    blocks, *others = task.args
    if _is_xarrays(task.func, _OF_VARIABLES):
        return Task(key, task.func, List(*map(in_one_piece, items_of(blocks))), *others)
    return Task(key, task.func, in_one_piece(blocks), *others)


def _function_of(layer: Layer) -> Any:
    is_one_task = type(layer) is MaterializedLayer and len(layer) == 1
    return first_call(layer)[0] if is_one_task else None


def _is_xarrays(method: Any, names: tuple[str, ...]) -> bool:
    is_theirs = str(getattr(method, "__module__", "")).startswith("xarray.")
    return is_theirs and getattr(method, "__qualname__", None) in names
