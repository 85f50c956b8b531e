"""Reading Dask's layers and tasks, in both their old and their new form."""

import logging
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask._task_spec import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from tlz import curry

from dask_zarrops.errors import LimitError, SourceError
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.planner.costs.outlines import Outline

logger = logging.getLogger("dask_zarrops")

Finding = TypeVar("Finding")

_PLACEHOLDER = "__dask_blockwise__"


class Unfusable(Exception):
    """The reason to leave a graph as it is."""


def outcome_of(rule: Callable[[], Finding]) -> Finding | Unfusable:
    """Return a rule's result, or the reason why it has none.

    Any error is such a reason, since stock's graph is right even if the rule is not.
    """
    try:
        return rule()
    except (Unfusable, LimitError, SourceError) as reason:
        return Unfusable(str(reason))
    except Exception as error:
        logger.debug("a rule failed", exc_info=True)
        return Unfusable(f"a rule failed with {type(error).__name__}: {error}")


def unknown(layer_name: str) -> Unfusable:
    return Unfusable(f"{user_word(layer_name)} is not a step that can be fused")


class Operand(NamedTuple):
    """An array that a Blockwise layer reads."""

    name: str
    indices: tuple[Any, ...]


class Invocation(NamedTuple):
    """A function with its arguments, as a task calls it."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def operands(self) -> list[Operand]:
        return [argument for argument in self.arguments if isinstance(argument, Operand)]


def unwrapped(function: Any, /, *arguments: Any, **keywords: Any) -> Invocation:
    """Return a call with the arguments of any ``partial`` or ``curry`` around its function."""
    while type(function) in (partial, curry):
        arguments, keywords = (*function.args, *arguments), {**function.keywords, **keywords}
        function = function.func
    return Invocation(function, arguments, keywords)


def blockwise_call(layer: Layer, adds_axes: bool = False) -> Invocation:
    """Return what a Blockwise layer runs on each block, with Operands for the arrays."""
    if (
        type(layer) is not Blockwise
        or layer.output_blocks is not None
        or (has_new_axes(layer) and not adds_axes)
    ):
        raise unknown(getattr(layer, "output", type(layer).__name__))

    def resolved(argument: Any) -> Any:
        key = reference(argument)
        if not (isinstance(key, str) and key.startswith(_PLACEHOLDER)):
            return argument
        value, indices = layer.indices[int(key.removeprefix(_PLACEHOLDER))]
        return value if indices is None else Operand(value, tuple(indices))

    task = layer.task
    keywords = {name: resolved(value) for name, value in task.kwargs.items()}
    return unwrapped(task.func, *map(resolved, task.args), **keywords)


def has_new_axes(layer: Blockwise) -> bool:
    """Whether the layer has an axis that its operands lack, or have in other blocks.

    Dask's optimiser adds the ``new_axes`` of the layers that it fuses to those of the last one, in
    place. So after a ``compute``, a layer may list axes that are not new to it.
    """
    if not layer.new_axes:
        return False
    counts = {
        index: count
        for name, indices in layer.indices
        if indices is not None
        for index, count in zip(indices, layer.numblocks[name])
    }
    added = layer.new_axes.keys() & set(layer.output_indices)
    return any(counts.get(index) != layer.dims[index] for index in added)


def reference(node: Any) -> Any:
    """The key that a node stands for, or None."""
    if type(node) is TaskRef:
        return node.key
    if type(node) is Alias:
        return node.target
    is_block_key = type(node) is tuple and node and type(node[0]) is str
    return node if is_block_key else None


def call_of(node: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return a task's function and arguments. For data, futures and keywords the function is None."""
    if type(node) is Task and not node.kwargs:
        return node.func, node.args
    if type(node) is tuple and node and callable(node[0]):
        return node[0], node[1:]
    return None, ()


def first_call(layer: Mapping[Any, Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return the function and the arguments of a materialised layer's first task."""
    return call_of(next(iter(layer.values()), None))


def held(node: Any) -> Any:
    """Return the data that a node of a graph holds, or else the node itself."""
    return node.value if isinstance(node, DataNode) else node


def items_of(container: Any) -> Any:
    return container.args if isinstance(container, NestedContainer) else container


def leaves(nested: Any) -> list[Any]:
    """Return the keys in nested lists, in order, with None for anything else."""
    keys, pending = [], [nested]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif (key := reference(item)) is None and isinstance(item, NestedContainer):
            pending += item.args
        else:
            keys.append(key)
    return keys[::-1]


def block_keys(name: str, chunks: Chunks) -> list[tuple[Any, ...]]:
    """Return the keys of an array's blocks, in C order."""
    return list(product([name], *(range(len(sizes)) for sizes in chunks)))


def declared_by(layer: Layer | None) -> Mapping[str, Any]:
    """Return what a layer says of its array, such as ``chunks`` and ``dtype``. It may say nothing."""
    return getattr(layer, "collection_annotations", None) or {}


def block_count(layer: Layer | None) -> int:
    """Return the number of a layer's blocks, without the tasks that only help to make them."""
    chunks = declared_by(layer).get("chunks")
    return len(layer or [None]) if chunks is None else prod(map(len, chunks))


def outline_of(layer: Layer) -> Outline:
    declared = declared_by(layer)
    values = prod(declared.get("shape", ()))
    return Outline(block_count(layer), values, values * np.dtype(declared.get("dtype")).itemsize)


def is_from(function: Any, module: str, name: str) -> bool:
    """Whether a function is the one of that name in a module, which is not imported to find out."""
    return function is getattr(sys.modules.get(module), name, object())


def is_lazy(value: Any) -> bool:
    return isinstance(value, GraphNode | TaskRef | Operand)


def plain_layer(graph: HighLevelGraph, name: str) -> Layer:
    """Return a layer, but raise if it has annotations, which a rewrite would lose."""
    if name not in graph.layers:
        raise unknown(name)
    layer = graph.layers[name]
    if layer.annotations:
        raise Unfusable(f"{user_word(name)} is annotated ({', '.join(sorted(layer.annotations))})")
    return layer


def literal_array(
    graph: HighLevelGraph, name: str, change: Callable[[HostArray], HostArray] = np.asarray
) -> HostArray | None:
    """Join the NumPy blocks that ``from_array`` has left in a layer, or return None if it has others.

    Each block is first passed through ``change``.
    """
    if type(layer := plain_layer(graph, name)) is not MaterializedLayer:
        return None
    blocks = {key: held(node) for key, node in layer.items()}
    if not all(type(block) is np.ndarray and key[0] == name for key, block in blocks.items()):
        return None
    nested = np.empty([last + 1 for last in max(blocks)[1:]], object)
    for key, block in blocks.items():
        nested[key[1:]] = change(block)
    return np.block(nested.tolist())


def ancestors(dependencies: Mapping[str, Iterable[str]], names: Iterable[str]) -> set[str]:
    """These layers and all that they depend on."""
    reached, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in reached:
            reached.add(name)
            pending.extend(dependencies.get(name, ()))
    return reached


def descendants(consumers: Mapping[str, Iterable[str]], names: Iterable[str]) -> set[str]:
    """These layers and all that are made from them."""
    return ancestors(consumers, names)


def consumers_in(dependencies: Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    """For each layer, those that depend on it."""
    consumers: dict[str, set[str]] = {name: set() for name in dependencies}
    for name, needs in dependencies.items():
        for other in needs:
            consumers.setdefault(other, set()).add(name)
    return consumers


def depths_in(
    dependencies: Mapping[str, Iterable[str]], order: Iterable[str], counted: Container[str]
) -> dict[str, int]:
    """Return, for each layer, the most ``counted`` layers on one path down from it.

    ``order`` lists each layer after those that it depends on.
    """
    depths: dict[str, int] = {}
    for name in order:
        below = max((depths[other] for other in dependencies.get(name, ())), default=0)
        depths[name] = below + (name in counted)
    return depths


def flat_keys(keys: object) -> list[Any]:
    """List the keys that an optimiser is given, which may be one key, or nested lists and sets."""
    return list(flatten([keys], container=(list, set)))


def is_finalize(name: object) -> bool:
    """Whether a layer's name is that of the step with which ``compute`` joins a result's blocks."""
    return str(name).startswith("finalize")


def layer_of(graph: HighLevelGraph, key: Any) -> str | None:
    name = key[0] if isinstance(key, tuple) else key
    return name if name in graph.layers else None


def salted(key: Any, salt: str) -> Any:
    """Another key that the dashboard shows under the same name."""
    return (f"{key[0]}-{salt}", *key[1:]) if isinstance(key, tuple) else f"{key}-{salt}"
