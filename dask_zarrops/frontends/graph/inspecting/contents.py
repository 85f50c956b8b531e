"""Finding objects wherever a graph holds them: in arguments, partials, closures or globals."""

import gc
import logging
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from dask.highlevelgraph import Layer

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    str(Path(__file__).parents[3]),  # This package, even where it runs from a checkout.
    "<frozen",
)
_MAX_OBJECT_ELEMENTS = 1 << 16
_SCALARS = (int, float, complex, bytes, range, slice, np.generic, np.dtype, type(None))
_MACHINERY = (ModuleType, FrameType, type, threading.Thread, logging.Logger)
"""Each leads to everything else in the process."""
_COMPILED = ("CPUDispatcher", "DUFunc", "GUFunc")
"""Numba's functions, which do what the Python function that they wrap does."""


class _Step(Enum):
    SKIP, TAKE, ENTER, FUNCTION, COMPILED, ARRAY, WEAK = range(7)


def objects_in(layers: Iterable[Layer], is_wanted: Callable[[type], bool]) -> Iterator[Any]:
    """Yield once each object in these layers whose type passes ``is_wanted``.

    Of those, only functions are looked into. No layer is materialised.
    """

    @cache
    def step_for(kind: type) -> _Step:
        if str(kind.__module__).startswith("numba.") and kind.__name__ in _COMPILED:
            return _Step.COMPILED
        if is_wanted(kind) and kind is not FunctionType:
            return _Step.TAKE
        is_client = kind.__name__ in ("Client", "Worker", "Scheduler")
        if (
            issubclass(kind, _SCALARS + _MACHINERY)
            or is_client
            or "asyncio" in str(kind.__module__)
        ):
            return _Step.SKIP
        if issubclass(kind, weakref.ref):
            return _Step.WEAK
        if issubclass(kind, np.ndarray):
            return _Step.ARRAY
        return _Step.FUNCTION if kind is FunctionType else _Step.ENTER

    seen: dict[int, object] = {}
    pending: list[Any] = list(layers)
    while pending:
        entered, reached = [], []
        for value in pending:
            step = step_for(type(value))  # type: ignore[arg-type]
            if step is _Step.SKIP or id(value) in seen:
                continue
            seen[id(value)] = value
            if step is _Step.ENTER:
                entered.append(value)
            elif step is _Step.TAKE:
                yield value
            elif step is _Step.FUNCTION:
                if is_wanted(FunctionType):
                    yield value
                reached += _reached_by(value)
            elif step is _Step.COMPILED:
                reached.append(value.__wrapped__)
            elif step is _Step.WEAK:  # Libraries' caches would lead to everything else.
                reached += [held for held in [value()] if is_wanted(type(held))]
            elif value.dtype.kind in "OTU" and value.size <= _MAX_OBJECT_ELEMENTS:
                reached += np.asarray(value).ravel().tolist()
        for kind in set(map(type, entered)):
            reached += _own_attributes(kind)
        pending = reached + gc.get_referents(*entered)


def is_unfinished(value: Any) -> bool:
    """Whether something that hides what it reads may still read. A finished future will not."""
    return getattr(value, "status", None) != "finished"


def is_users_function(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_LIBRARIES)


def _reached_by(function: FunctionType) -> list[Any]:
    """Return what a function refers to. Globals count only where the user's own code names them."""
    attached = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    attached += vars(function).values()
    if not is_users_function(function):
        return attached
    codes = list(codes_in(function.__code__))
    names = {name for code in codes for name in code.co_names}
    named = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for scope in (value for value in list(named) if _is_users(value)):
        named += [vars(scope)[name] for name in names & vars(scope).keys()]
    return [*attached, *named, *(value for code in codes for value in code.co_consts)]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of the functions and comprehensions inside it."""
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from codes_in(value)


def _own_attributes(kind: type) -> list[Any]:
    """The methods and class attributes of the user's own classes."""
    return [value for base in kind.__mro__ if _is_users(base) for value in vars(base).values()]


def _is_users(scope: object) -> bool:
    """Whether a module or a class is from outside the installed libraries."""
    if isinstance(scope, type):
        return scope.__module__ == "__main__" or _is_users(sys.modules.get(str(scope.__module__)))
    file = vars(scope).get("__file__") if isinstance(scope, ModuleType) else None
    return isinstance(file, str) and not file.startswith(_LIBRARIES)
