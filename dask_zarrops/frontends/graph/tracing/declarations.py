"""Proving that a layer's blocks have the dtype, the shape and the type that it declares.

``map_blocks``, ``from_delayed`` and their kin take those on the caller's word, and Dask passes the
claim on. A plan is typed before any block arrives, so it may take only blocks that are proved.
"""

import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
from dask._task_spec import Task
from dask.array import chunk, einsumfuncs
from dask.array.dispatch import to_cupy_dispatch
from dask.array.slicing import getitem_variadic
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import M

from dask_zarrops.execute.blocks import ViewSlicer
from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends.graph.layers import elementwise, flox, reads, reshapes
from dask_zarrops.frontends.graph.layers.quantiles import is_quantile_function, sample_block
from dask_zarrops.frontends.graph.layers.trees import MERGES, check_options, tree_at
from dask_zarrops.frontends.graph.match import places
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    block_keys,
    blockwise_call,
    call_of,
    declared_by,
    held,
    outcome_of,
    reference,
    unwrapped,
)
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import DType, on_device

_MOVERS = (operator.getitem, M.reshape, np.broadcast_to)
_MOVERS_OF_DASK = {
    "dask.array.chunk": {"getitem"},
    "dask.array.core": {
        *("concatenate3", "concatenate_shaped"),
        *("_vindex_merge", "_vindex_slice_and_transpose"),
    },
    "dask.array._shuffle": {"_getitem", "concatenate_arrays"},
}
"""Dask's functions that only move values. They are listed by name, since releases differ."""
_MAKERS = {
    "dask.array.chunk": {"arange", "linspace"},
    "dask.array.random": {"_apply_random", "_apply_random_func"},
}
"""The functions that make values, for whose layers Dask itself works out what is declared."""
_CHECKS = {
    module: {"_weight_check"} for module in ("xarray.computation.weighted", "xarray.core.weighted")
}
_LIBRARIES_THAT_KNOW_THEIR_DTYPE = {"h5py", "xarray", "zarr"}


class Declarations:
    """Checks the layers of one graph, each at most once."""

    def __init__(
        self, graph: HighLevelGraph, is_traced: Callable[[str], bool] | None = None
    ) -> None:
        """``is_traced`` says whether a tracer has already shown a layer to be as it declares."""
        self._graph, self._is_traced = graph, is_traced
        self._inputs: dict[str, Iterable[str] | Unfusable] = {}

    def doubt_about(self, name: str) -> str | None:
        """Return the reason why a layer's blocks may not be as declared, or None if they are."""
        seen, pending = set(), [name]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if name not in self._inputs:
                self._inputs[name] = outcome_of(lambda: self._checked_inputs(name))
            inputs = self._inputs[name]
            if isinstance(inputs, Unfusable):
                return f"the blocks of {user_word(name)} may not be what they declare"
            pending += sorted(inputs)
        return None

    def _checked_inputs(self, name: str) -> Iterable[str]:
        """Return the layers that must be as declared for this one to be. Raises if it may not be."""
        layer = self._graph.layers[name]
        if type(layer) is OutputLayer or (self._is_traced and self._is_traced(name)):
            return []
        if places.is_search(name):
            dtype, inputs = np.dtype(np.intp), [places.search_tree(self._graph, name).source]
        elif "-aggregate-" in name and not name.startswith("groupby_"):
            dtype, inputs = self._reduced(name)
        elif flox.is_result(name):
            dtype, inputs = self._grouped(name)
        elif type(layer) is Blockwise:
            call = blockwise_call(layer, adds_axes=True)
            dtype = self._dtype_from(layer, call)
            inputs = [
                operand.name for operand in call.operands if operand.name not in layer.io_deps
            ]
        else:
            _require(type(layer) is MaterializedLayer)
            self._check_tasks(name, layer)
            return self._graph.dependencies[name]
        _require(dtype == self._declared_dtype(name))
        return inputs

    def _reduced(self, name: str) -> tuple[DType, list[str]]:
        tree = tree_at(self._graph, name)
        check_options(tree)
        tree.check_merges(MERGES[tree.first.function])
        if tree.first.function in (chunk.any, chunk.all):
            return np.dtype(bool), [tree.source]
        dtype = tree.first.keywords.get("dtype", self._declared_dtype(tree.source))
        return np.dtype(dtype), [tree.source]

    def _grouped(self, name: str) -> tuple[DType, list[str]]:
        grouping = flox.FloxGraph.at(self._graph, name)
        flox.check_is_floxs_own(grouping.aggregation)
        return np.dtype(grouping.aggregation.dtype["final"]), [grouping.first.arguments[0].name]

    def _dtype_from(self, layer: Blockwise, call: Invocation) -> DType:
        """Return the dtype of a Blockwise layer's blocks, if its inputs are as declared."""
        if call.function in reads.GETTERS:
            return _dtype_of_slices(reads.looked_up(self._graph, call.arguments[0]))
        if constant := elementwise.constant_in(layer, call):
            return constant[0].dtype
        if flox.makes_codes(call.function):
            return self._declared_dtype(layer.output)
        operands = call.operands
        if call.function in (np.transpose, np.swapaxes):
            reshapes.transposed_order(layer, call)
            return self._declared_dtype(operands[0].name)
        if call.function is getitem_variadic or elementwise.is_masking(call):
            return self._declared_dtype(operands[0].name)
        if _hands_on(call):
            self._check_chunks(layer, operands)
            return self._declared_dtype(operands[0].name)
        if is_quantile_function(call.function):
            return self._dtype_of_quantiles(layer, call)
        if call.function is not einsumfuncs.chunk_einsum:
            elementwise.operation_of(layer.output, call)
            elementwise.check_alignment(layer, call)
            self._check_chunks(layer, operands)
        samples = (
            np.ones((1,) * len(argument.indices), self._declared_dtype(argument.name))
            if type(argument) is Operand
            else argument
            for argument in call.arguments
        )
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return call.function(*samples, **call.keywords).dtype

    def _dtype_of_quantiles(self, layer: Blockwise, call: Invocation) -> DType:
        values, *others = call.arguments
        chunks = self._declared(values.name)["chunks"]
        axes = np.lib.array_utils.normalize_axis_tuple(call.keywords["axis"], len(chunks))
        _require(all(len(chunks[axis]) == 1 for axis in axes))
        expected = [(1,) if axis in axes else sizes for axis, sizes in enumerate(chunks)]
        if not call.keywords.get("keepdims"):
            expected = [sizes for axis, sizes in enumerate(expected) if axis not in axes]
        declared = list(self._declared(layer.output)["chunks"])
        _require(declared[len(declared) - len(expected) :] == expected)
        samples = (
            np.ones(1, self._declared_dtype(q.name)) if type(q) is Operand else q for q in others
        )
        sampled = call._replace(arguments=tuple(samples))
        return sample_block(
            sampled, self._declared_dtype(values.name), tuple(map(sum, chunks))
        ).dtype

    def _check_chunks(self, layer: Blockwise, operands: list[Operand]) -> None:
        """Raise unless an elementwise step declares its operands' chunks. ``chunks=`` can claim any."""
        possible: dict[object, list[str]] = {index: [] for index in layer.output_indices}
        for operand in operands:
            for index, sizes in zip(operand.indices, self._declared(operand.name)["chunks"]):
                possible[index].append(repr(sizes))  # As text, an unknown size equals itself.
        for index, sizes in zip(layer.output_indices, self._declared(layer.output)["chunks"]):
            _require(repr(sizes) in possible[index])

    def _check_tasks(self, name: str, layer: MaterializedLayer) -> None:
        """Each task must hold a block as declared, or be one of Dask's that move or make values."""
        declared = self._declared(name)
        shapes = dict(zip(block_keys(name, declared["chunks"]), product(*declared["chunks"])))
        functions = {}
        for key, node in layer.items():
            function = node.func if isinstance(node, Task) else call_of(node)[0]
            if function is not None:
                functions[id(function)] = unwrapped(function).function
            elif key in shapes and reference(node) is None:
                block = held(node)
                _require(_is_plain(block) and block.dtype == declared["dtype"])
                _require(block.shape == shapes[key])
        if movers := [function for function in functions.values() if not _is_in(_MAKERS, function)]:
            _require(all(mover in _MOVERS or _is_in(_MOVERS_OF_DASK, mover) for mover in movers))
            dtypes = set(map(self._declared_dtype, self._graph.dependencies[name]))
            _require(dtypes == {np.dtype(declared["dtype"])})

    def _declared(self, name: str) -> Any:
        declared = declared_by(self._graph.layers[name])
        _require(bool(declared))
        return declared

    def _declared_dtype(self, name: str) -> DType:
        return np.dtype(self._declared(name)["dtype"])


def _require(condition: bool) -> None:
    if not condition:
        raise Unfusable


def _is_plain(block: object) -> bool:
    is_on_host = type(block) in (np.ndarray, np.memmap) or isinstance(block, np.generic)
    return is_on_host or on_device(block)


def _dtype_of_slices(holder: Any) -> DType:
    library = type(holder).__module__.partition(".")[0]
    is_known = type(holder) is ViewSlicer or library in _LIBRARIES_THAT_KNOW_THEIR_DTYPE
    _require(is_known or _is_plain(holder))
    return holder.view.dtype if type(holder) is ViewSlicer else np.dtype(holder.dtype)


def _hands_on(call: Invocation) -> bool:
    """Whether a call returns its block unchanged, or a copy of it on the host or on a GPU."""
    to_device = getattr(sys.modules.get("cupy"), "asarray", None)
    copies = (to_device, to_cupy_dispatch, np.copy)
    is_known = call.function in copies or _is_in(_CHECKS, call.function)
    return is_known and len(call.arguments) == 1 and not call.keywords


def _is_in(names_by_module: dict[str, set[str]], function: Any) -> bool:
    names = names_by_module.get(getattr(function, "__module__", ""), ())
    return getattr(function, "__name__", None) in names
