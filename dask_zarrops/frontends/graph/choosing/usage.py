"""Which blocks of a graph's layers are used, found sooner than by culling it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from graphlib import TopologicalSorter
from math import prod
from typing import Any

from dask.blockwise import Blockwise
from dask.core import keys_in_tasks
from dask.highlevelgraph import Layer, MaterializedLayer

from dask_zarrops.frontends.graph.layers.overlaps import blocks_behind, exchanges_in, is_overlap
from dask_zarrops.frontends.graph.tasks import block_count, declared_by
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.planner.costs.outlines import is_worth_looking_at
from dask_zarrops.storage.grid import Region, whole

INDEXING = ("getitem", "blocks", "vindex", "shuffle")
"""The starts of the names of layers that may use only some of their input's blocks."""


class Usage:
    """Follows the keys that are wanted down through the layers, each after all that use it.

    It may count a block as used that is not, but never the reverse.
    """

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._layers = layers
        self.blocks: dict[str, set[Any] | None] = {}
        """The keys that are used of each layer met so far; None for all of them."""

    def want_all(self, names: Iterable[str]) -> None:
        self.blocks.update(dict.fromkeys(names))

    def want(self, keys: Iterable[Any]) -> None:
        """Note that these keys are used. Each names its layer."""
        by_layer = defaultdict(set)
        for key in keys:
            by_layer[_layer_name(key)].add(key)
        for name, used in by_layer.items():
            if (known := self.blocks.setdefault(name, set())) is not None:
                known |= used
                if len(known) >= block_count(self._layers.get(name)):
                    self.blocks[name] = None

    def follow(self, name: str, needs: Set[str], is_exact: bool = False) -> None:
        """Note what a layer's used tasks take.

        Unless ``is_exact``, it spares itself a look at most large layers whose blocks are all used.
        """
        layer, keys = self._layers.get(name), self.blocks[name]
        if keys and is_overlap(layer):
            return self.want(blocks_behind(layer, keys))
        may_follow = type(layer) in (Blockwise, MaterializedLayer)
        if not (may_follow and layer and (keys or self._picks(name, needs, is_exact))):
            return self.want_all(needs)
        taken = _keys_taken(layer, set(keys or layer), _KeysOf(layer, needs))
        self.want(key for key in taken if _layer_name(key) in needs)
        # The keys of other layers than an array's need not say which layer they are in.
        self.want_all(n for n in needs if "chunks" not in declared_by(self._layers.get(n)))

    def is_all_used(self, name: str) -> bool:
        """Whether every block of a layer is used."""
        return name in self.blocks and self.blocks[name] is None

    def box_of(self, name: str, counts: Shape) -> Region | None:
        """Return the indices of a layer's used blocks, or None unless they make up a box."""
        if (used := self.blocks[name]) is None:
            return whole(counts)
        box = tuple(range(min(along), max(along) + 1) for along in zip(*(key[1:] for key in used)))
        return box if prod(map(len, box)) == len(used) else None

    def is_thin(self, name: str) -> bool:
        """Whether so few of a layer's blocks are used that looking at all its tasks would not pay."""
        if (used := self.blocks[name]) is None:
            return False
        return not is_worth_looking_at(block_count(self._layers[name]), len(used))

    def _picks(self, name: str, needs: Set[str], is_exact: bool) -> bool:
        """Whether it pays to find out if a layer that is used whole leaves out blocks of its inputs."""
        layer, sources = self._layers[name], [self._layers.get(other) for other in needs]
        if type(layer) is Blockwise:  # An index that is repeated takes a diagonal.
            return any(len(set(axes)) < len(axes) for _, axes in layer.indices if axes)
        if type(layer) is not MaterializedLayer:
            return False
        if str(name).startswith(INDEXING):
            return is_exact or any(takes_little(layer, source) for source in sources)
        # Any other layer is worth a look if it has too few tasks to take a block with each.
        return is_exact and any(len(layer) < block_count(source) for source in sources)


@dataclass(frozen=True)
class _KeysOf:
    """Stands for the set of all keys, which Dask asks whether an argument of a task is one."""

    layer: Layer
    needs: Set[str]

    def __contains__(self, key: object) -> bool:
        return _layer_name(key) in self.needs or key in self.layer


def _keys_taken(layer: Layer, keys: set[Any], every_key: Any) -> set[Any]:
    """Return the keys that some of a layer's tasks depend on, without looking at its other tasks."""
    if isinstance(layer, Blockwise):
        return set().union(*layer.cull(keys, every_key)[1].values())
    taken: set[Any] = set()
    while keys:
        more = keys_in_tasks(every_key, [layer[key] for key in keys if key in layer]) - taken
        taken |= more
        keys = more
    return taken


def from_the_results(needs: Mapping[str, set[str]]) -> list[str]:
    """Return the layers in an order that has each after all those that use it."""
    return list(TopologicalSorter(needs).static_order())[::-1]


def usage_of(
    layers: Mapping[str, Layer], needs: Mapping[str, set[str]], outputs: set[str], exact: Set[str]
) -> Usage:
    """Return what the outputs use. The ``exact`` layers are followed even where that takes long."""
    usage = Usage(layers)
    usage.want_all(outputs)
    for name in from_the_results(needs):
        if name in usage.blocks:
            usage.follow(name, needs.get(name, set()), name in exact)
    return usage


def takes_little(layer: Layer, source: Layer | None, is_reduced: bool = False) -> bool:
    """Whether a layer has so few tasks that looking at every one of its source's would not pay."""
    if source is None or {type(layer), type(source)} != {MaterializedLayer}:
        return False
    return not is_worth_looking_at(len(source), len(layer), is_reduced)


def listed_tasks(layer: Layer) -> int:
    """Return a layer's tasks; none if it is Blockwise, since Dask fuses that with the layer below."""
    if is_overlap(layer):
        return exchanges_in(layer)
    return len(layer) if type(layer) is MaterializedLayer else 0


def _layer_name(key: Any) -> Any:
    return key[0] if type(key) is tuple and key else key
