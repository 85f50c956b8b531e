"""The shape of flox's graphs: a function on each block, and its three ways to merge the results."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    is_from,
    leaves,
    literal_array,
    plain_layer,
    reference,
    unwrapped,
)
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.kernels.generic.labels import distinct_labels
from dask_zarrops.plan.boxes import slices_of
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Chunks

_RESULT = re.compile(r"groupby_\w+-[0-9a-f]{32}")


def is_result(name: str) -> bool:
    return bool(_RESULT.fullmatch(name))


def makes_codes(function: object) -> bool:
    """Whether a function is a step by which flox turns lazy labels into integer codes."""
    return _is_flox(function, "_lazy_factorize_wrapper", "_ravel_factorized")


def check_is_floxs_own(aggregation: Any) -> None:
    """Raise unless an Aggregation is the one that flox has under that name.

    A user's may have any name. flox appends a count to its own, for ``min_count``.
    """
    built_in = sys.modules["flox.aggregations"].AGGREGATIONS[aggregation.name]
    for step in ("chunk", "combine", "numpy"):
        functions = list(map(unwrapped, getattr(aggregation, step)))
        expected = list(map(unwrapped, getattr(built_in, step)))
        most = len(expected) + 1 if aggregation.min_count > 0 else len(expected)
        if functions[: len(expected)] != expected or len(functions) > most:
            raise Unfusable("it is an Aggregation of the caller's own")
    if aggregation.finalize not in (None, built_in.finalize) or aggregation.preprocess:
        raise Unfusable("it is an Aggregation of the caller's own")


def unfamiliar() -> Unfusable:
    return Unfusable("flox's graph does not have a shape that is known")


def _is_flox(function: object, *names: str) -> bool:
    modules = "flox.core", "flox.dask", "flox.factorize"  # Releases differ in which has what.
    return any(is_from(function, module, name) for module in modules for name in names)


def _dtype_for(groups: int) -> DType:
    """Return the narrowest dtype that holds -1, the codes of that many groups, and their number."""
    return np.min_scalar_type(-1 - groups)


def _narrowed(codes: HostArray) -> HostArray:
    """Return a block of codes in the narrowest dtype, so that each later pass over them is quick.

    Raise if any is below -1, which flox never gives.
    """
    if codes.dtype.kind != "i":
        return codes
    if codes.min(initial=0) < -1:
        raise unfamiliar()
    return codes.astype(_dtype_for(int(codes.max(initial=0))))


def _is_identity(places: HostArray) -> bool:
    """Whether a table gives each code itself. Its last entry is for code -1."""
    return np.array_equal(places[:-1], np.arange(places.size - 1))


class Numbering(NamedTuple):
    """The groups in the order that the result has them."""

    codes: HostArray | None
    """Each value's group. None if Dask computes them, and they are in that order already."""
    sizes: tuple[int, ...]
    """The number of groups in each of the result's blocks."""
    absent: HostArray | None = None
    """The groups without members, if flox gives those the caller's fill value."""


@dataclass(frozen=True, eq=False)
class FloxGraph:
    """The layers of one flox reduction, whose reduced axes are the last.

    ``at`` looks at only one task in each layer, and ``numbering`` checks them all.
    """

    graph: HighLevelGraph
    result: Blockwise
    top: str
    """The layer whose tasks finish the groups."""
    bottom: Blockwise
    first: Invocation
    last: Invocation

    @classmethod
    def at(cls, graph: HighLevelGraph, name: str) -> "FloxGraph":
        result = plain_layer(graph, name)
        call = blockwise_call(result, adds_axes=True)
        is_extraction = _is_flox(call.function, "_extract_result")
        if not (is_extraction and isinstance(call.arguments[0], Operand)):
            raise unfamiliar()
        top = below = call.arguments[0].name
        while type(layer := plain_layer(graph, below)) is MaterializedLayer:
            if len(graph.dependencies[below]) != 1:
                raise Unfusable("it is already computed")
            (below,) = graph.dependencies[below]
        first = blockwise_call(layer)
        first_key = (top, *[0] * len(layer.output_indices))
        finishing = call_of(graph.layers[top].get(first_key))[0] if top != below else None
        last = unwrapped(finishing) if finishing else first
        if composed := getattr(first.function, "funcs", None):
            if len(composed) != 1 or not _is_flox(composed[0], "_expand_dims"):
                raise unfamiliar()
            first = unwrapped(first.function.first, *first.arguments, **first.keywords)
        elif finishing:
            raise Unfusable(
                "its labels are not known beforehand, or it is not a reduction that can be fused"
            )
        expected = ("chunk_reduce", "_aggregate") if finishing else ("_reduce_blockwise",) * 2
        if not all(map(_is_flox, (first.function, last.function), expected)):
            raise unfamiliar()
        flox_graph = cls(graph, result, top, layer, first, last)
        if call.keywords != {"key": flox_graph.aggregation.name} or len(first.arguments) != 2:
            raise unfamiliar()
        return flox_graph

    @property
    def aggregation(self) -> Any:
        return self.last.keywords["agg"]

    @property
    def is_blockwise(self) -> bool:
        return self.first.function is self.last.function

    @cached_property
    def kept(self) -> tuple[int, ...]:
        axes, ndim = tuple(self.first.keywords["axis"]), len(self.bottom.output_indices)
        values, labels = self.first.arguments
        if (
            values.indices != self.bottom.output_indices
            or labels.indices != values.indices[-len(labels.indices) :]
        ):
            raise unfamiliar()
        if sorted(axes) != [*range(ndim - len(labels.indices), ndim)]:
            raise Unfusable("its labels vary along an axis that is not reduced")
        if self.last.keywords["reindex"].array_type.name not in ("AUTO", "NUMPY"):
            raise Unfusable("its result is sparse")
        return tuple(range(ndim - len(axes)))

    def numbering(self, chunks: Chunks) -> Numbering:
        """Check every task, and number the groups. ``chunks`` are those of the array that is reduced."""
        blocks, codes = Partition.of_blocks(chunks[len(self.kept) :]), self._codes()
        codes = None if codes is None else np.broadcast_to(codes, blocks.shape)
        if self.is_blockwise:
            self._check_blockwise(tuple(map(len, chunks)))
            return self._by_block(codes, blocks)
        cohorts = self._cohorts(tuple(map(len, chunks)))
        order, sizes = np.concatenate(cohorts), tuple(map(len, cohorts))
        has_every_group = self.last.keywords["reindex"].blockwise
        if codes is None:
            if not (has_every_group and np.array_equal(order, np.arange(order.size))):
                raise Unfusable("its labels are lazy, and flox is not to reindex each block")
            return Numbering(None, sizes)
        places = np.full(max(int(order.max()), int(codes.max())) + 2, -1, _dtype_for(order.size))
        places[order] = np.arange(order.size)
        if np.count_nonzero(places >= 0) < order.size or order.min() < 0:
            raise unfamiliar()
        codes = np.ascontiguousarray(codes, places.dtype) if _is_identity(places) else places[codes]
        if has_every_group:
            return Numbering(codes, sizes)
        is_absent = np.ones(order.size + 1, bool)  # The extra entry is for code -1.
        is_absent[codes] = False
        is_absent = is_absent[:-1]
        return Numbering(codes, sizes, is_absent if is_absent.any() else None)

    def _codes(self) -> HostArray | None:
        """Return the labels' integer codes if the graph holds them, as it does for labels in memory."""
        codes = literal_array(self.graph, self.first.arguments[1].name, _narrowed)
        return None if codes is None or codes.dtype.kind != "i" else codes

    def _by_block(self, codes: HostArray | None, blocks: Partition) -> Numbering:
        """Number the groups where each block gives its own. -1 is one, unless the groups are listed."""
        if codes is None:
            raise Unfusable("its labels are lazy, and flox takes each block alone")
        listed = self.first.keywords["expected_groups"]
        boxes = [slices_of(blocks.box(index)) for index in blocks.indices()]
        if listed is not None:
            if len(boxes) > 1 or not np.array_equal(distinct_labels(codes[codes >= 0]), listed):
                raise Unfusable("flox takes each block alone, and a group has no members in one")
            return Numbering(codes.astype(_dtype_for(int(codes.max()) + 1)), (len(listed),))
        if not self.first.keywords["sort"]:
            raise Unfusable("flox is told not to sort the groups")
        present_codes = [distinct_labels(codes[box]) for box in boxes]
        sizes = tuple(map(len, present_codes))
        numbered = np.empty(codes.shape, _dtype_for(sum(sizes)))
        places = np.empty(int(codes.max()) + 2, numbered.dtype)  # The extra entry is for code -1.
        for box, present, first in zip(boxes, present_codes, accumulate(sizes, initial=0)):
            places[present] = np.arange(first, first + present.size)
            numbered[box] = places.take(codes[box])
        return Numbering(numbered, sizes)

    def _check_blockwise(self, counts: Shape) -> None:
        """Raise unless the top layer only lists the blocks of several reduced axes along one."""
        if self.top == self.bottom.output:
            return
        cut, layer = len(self.kept), self.graph.layers[self.top]
        for kept in product(*map(range, counts[:cut])):
            for number, place in enumerate(product(*map(range, counts[cut:]))):
                node = layer.get((self.top, *kept, *[0] * (len(place) - 1), number))
                if reference(node) != (self.bottom.output, *kept, *place):
                    raise unfamiliar()

    def _cohorts(self, counts: Shape) -> list[HostArray]:
        """The groups that each block of the result has. For map-reduce, one block has them all."""
        cut, cohorts = len(self.kept), dict[int, HostArray]()
        every_block = set(product(*map(range, counts[cut:])))
        for key, node in self.graph.layers[self.top].items():
            if key[0] != self.top:
                continue
            call = unwrapped(call_of(node)[0])
            if (
                call.function is not self.last.function
                or call.keywords["agg"] is not self.aggregation
            ):
                raise unfamiliar()
            groups = np.asarray(call.keywords["expected_groups"])
            taken = list(self._blocks_under(node))
            places = {block[1 + cut :] for block in taken}
            is_whole = places == every_block or "-cohorts-" in self.top
            if (
                not is_whole
                or len(places) < len(taken)
                or {block[1 : 1 + cut] for block in taken} != {key[1 : 1 + cut]}
            ):
                raise Unfusable("only some of its blocks are reduced")
            if not np.array_equal(cohorts.setdefault(key[-1], groups), groups):
                raise unfamiliar()
        return [cohorts[number] for number in range(len(cohorts))]

    def _blocks_under(self, node: Any) -> Iterator[Any]:
        top = self.graph.layers[self.top]
        for key in leaves(list(call_of(node)[1])):
            if key[0] == self.bottom.output:
                yield key
                continue
            below = top[key] if key in top else self.graph.layers[key[0]][key]
            function = unwrapped(call_of(below)[0]).function
            if not _is_flox(function, "_simple_combine", "reindex_intermediates"):
                raise unfamiliar()
            yield from self._blocks_under(below)
