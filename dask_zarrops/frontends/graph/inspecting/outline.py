"""What a dask array computes, without the tokens in its names.

A token may differ between two runs of one program: xarray's holds the time of the store's folder.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from graphlib import TopologicalSorter
from types import FunctionType
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.utils import key_split

from dask_zarrops.frontends.graph.inspecting.contents import codes_in, is_users_function
from dask_zarrops.frontends.graph.tasks import Unfusable, blockwise_call, declared_by
from dask_zarrops.plan.sources import digest

_TOKEN = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def outline_of(array: Array) -> str:
    """Return a hash of an array's steps and their order. If two differ, other code made them."""
    graph = array.dask
    outlines: dict[str, str] = {}
    for name in TopologicalSorter(graph.dependencies).static_order():
        layer, inputs = graph.layers.get(name), graph.dependencies.get(name, ())
        is_literal = str(name).startswith("array-") and not inputs
        facts = [
            name if is_literal else key_split(name),
            declared_by(layer).get("chunks"),
            sorted(outlines[other] for other in inputs),
        ]
        if type(layer) is Blockwise:
            with suppress(Unfusable, ValueError):  # A closure's cell may be empty.
                call = blockwise_call(layer, adds_axes=True)
                facts += [outlines.get(operand.name) for operand in call.operands]
                facts += _lasting([call.function, *call.arguments, *call.keywords.values()], set())
        outlines[name] = digest(*facts)
    return outlines[array.name]


def _lasting(values: Iterable[Any], seen: set[FunctionType]) -> Iterator[object]:
    """Yield what is the same in every run: numbers, text, and the code and constants of functions."""
    for value in values:
        if isinstance(value, int | float | np.number):
            yield value
        elif isinstance(value, str):
            yield _TOKEN.sub("", value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield tokenize(value)
        elif type(value) is tuple:
            yield from _lasting(value, seen)
        elif type(value) is partial:
            yield from _lasting([value.func, *value.args, *value.keywords.values()], seen)
        elif isinstance(value, FunctionType) and value not in seen:
            seen.add(value)
            yield from _lasting(_parts_of(value), seen)
        else:
            yield getattr(value, "__name__", None) if callable(value) else None


def _parts_of(function: FunctionType) -> Iterator[Any]:
    yield function.__name__
    if is_users_function(function):
        for code in codes_in(function.__code__):
            yield from (code.co_code.hex(" "), code.co_names, code.co_consts)
        variables = inspect.getclosurevars(function)
        yield function.__defaults__
        for scope in (variables.nonlocals, variables.globals):
            yield from (scope[name] for name in sorted(scope))
