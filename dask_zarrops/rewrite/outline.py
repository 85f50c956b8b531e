"""What a dask array computes, without the tokens in its names.

A token may differ between two runs of one program: xarray's holds the time of the store's folder.
"""

from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.utils import funcname, key_split

from dask_zarrops.rewrite.contents import codes_in, is_users_function
from dask_zarrops.rewrite.nodes import Unfusable, blockwise_call


def outline_of(array: Array) -> list[str]:
    """Return text for each layer. Arrays whose outlines differ are not made by the same code."""
    lines = []
    for name, layer in array.dask.layers.items():
        declared = layer.collection_annotations or {}
        is_literal = str(name).startswith("array-") and not array.dask.dependencies[name]
        facts = [name if is_literal else key_split(name), declared.get("chunks")]
        if type(layer) is Blockwise:
            with suppress(Unfusable):
                call = blockwise_call(layer, adds_axes=True)
                facts += _plain((call.function, *call.arguments, *call.keywords.values()))
        lines.append(repr(facts))
    return sorted(lines)


def _plain(values: tuple[Any, ...]) -> Iterator[object]:
    """The numbers among some values, and the names and the code of the functions."""
    for value in values:
        if isinstance(value, int | float | np.number):
            yield value
        elif isinstance(value, FunctionType) and is_users_function(value):
            for code in codes_in(value.__code__):
                yield code.co_code, code.co_names
                yield from _plain(code.co_consts)
            yield from _plain(value.__defaults__ or ())
        elif callable(value):
            yield funcname(value) if hasattr(value, "__name__") else type(value).__name__
