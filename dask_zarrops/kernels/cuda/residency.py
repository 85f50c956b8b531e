"""Keeping a task's tables and results on the GPU, so that the host waits for it only at the end.

A device reads a block in far less time than one blocking copy takes. Outside ``staying``, or for
arrays on the host, everything here happens at once.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    Filtered,
    HostArray,
    arrays_in,
    flattened,
    namespace,
    on_device,
)

Value = TypeVar("Value")


class _Pending(NamedTuple):
    use: Callable[..., object]
    arrays: tuple[Any, ...]


class _Open(NamedTuple):
    value: Any
    close: Callable[[Any], object]


@dataclass
class _Stay:
    max_held_bytes: int
    streams: dict[int, Any] = field(default_factory=dict)
    constants: dict[tuple[int, int], tuple[HostArray, Block]] = field(default_factory=dict)
    open: dict[Hashable, _Open] = field(default_factory=dict)
    pending: list[_Pending] = field(default_factory=list)
    actions: list[Callable[[], object]] = field(default_factory=list)
    held_bytes: int = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stay: _Stay | None = None
        self.streams: dict[object, Any] = {}
        """CuPy pools memory by stream, so a new stream for every task would strand some each time."""


_thread = _PerThread()


@contextmanager
def staying(max_held_bytes: int) -> Iterator[None]:
    """Keep results on the device for one task, which must ``copy_back`` before it reads them.

    ``make_room`` copies them back early if the arrays that wait there pass the limit.
    """
    outer, _thread.stay = _thread.stay, (stay := _Stay(max_held_bytes))
    try:
        yield
    finally:
        _thread.stay = outer
        for stream in stay.streams.values():  # Its blocks may be freed as soon as it ends.
            stream.synchronize()


@contextmanager
def beside(*blocks: Block) -> Iterator[None]:
    """Work on the device of the first of these that is on one, and on the task's stream there."""
    with ExitStack() as stack:
        if (block := next(filter(on_device, blocks), None)) is not None:
            stack.enter_context(device := block.device)
            if stay := _thread.stay:
                stack.enter_context(_stream_on(device.id, namespace(block), stay))
        yield


def _stream_on(number: int, cupy: Any, stay: _Stay) -> Any:
    if number not in stay.streams:
        if (cupy, number) not in _thread.streams:
            _thread.streams[cupy, number] = cupy.cuda.Stream(non_blocking=True)
        stay.streams[number] = _thread.streams[cupy, number]
        # The tasks that made the blocks may have left work on the default stream.
        stay.streams[number].wait_event(cupy.cuda.get_current_stream().record())
    return stay.streams[number]


def uploaded(constant: HostArray, like: Block) -> Block:
    """A copy of a host array on the device of ``like``. It is sent only once in a task."""
    known = _thread.stay.constants if _thread.stay else {}
    if (key := (id(constant), like.device.id)) not in known:
        known[key] = constant, namespace(like).asarray(constant)
    return known[key][1]


@contextmanager
def accumulating(
    key: Hashable, like: Block, make: Callable[[], Value], close: Callable[[Value], object]
) -> Iterator[Value]:
    """Something on the block's device that all the task's blocks add to.

    It is made when first asked for. ``copy_back`` calls ``close``, which should call ``when_copied``.
    """
    known, key = _thread.stay.open if _thread.stay else {}, (key, like.device.id)
    if key not in known:
        known[key] = _Open(make(), close)
    yield known[key].value
    if not _thread.stay:
        close(known[key].value)


def key_of(state: HostArray) -> Hashable:
    """Return a key that is the same for every view of the same part of a state."""
    return state.ctypes.data, state.shape


def total_for(
    state: HostArray, like: Block, merge: np.ufunc = np.add
) -> AbstractContextManager[Block]:
    """An array on the block's device for kernels to add to, which is later merged into the state."""
    cupy = namespace(like)

    def make() -> Block:
        return cupy.zeros(state.shape, state.dtype) if merge is np.add else cupy.array(state)

    close = partial(when_copied, lambda copy: merge(state, copy, out=state))
    return accumulating(key_of(state), like, make, close)


def hold(block: Block) -> None:
    """Note that a block stays on its device until ``copy_back``."""
    if stay := _thread.stay:
        stay.held_bytes += sum(array.nbytes for array in arrays_in(block))


def when_copied(use: Callable[..., object], *arrays: Any) -> None:
    """Call ``use`` with the arrays on the host, now or at ``copy_back``. Nothing may change them."""
    if not any(map(on_device, arrays)):
        use(*arrays)
    elif stay := _thread.stay:
        stay.pending.append(_Pending(use, arrays))
        for block in filter(on_device, arrays):
            hold(block)
    else:
        _deliver([_Pending(use, arrays)])


def after_copying(action: Callable[[], object]) -> None:
    """Run an action once the totals that are being copied back have reached their states."""
    if stay := _thread.stay:
        stay.actions.append(action)
    else:
        action()


def make_room() -> None:
    """Copy back now if more is held than the task may hold."""
    if (stay := _thread.stay) and stay.held_bytes > stay.max_held_bytes:
        copy_back()


def copy_back() -> None:
    """Bring every result to the host, in one copy from each device.

    Results of unknown length take a second: the first brings their lengths.
    """
    while (stay := _thread.stay) and (stay.open or stay.pending):
        closing, stay.open = stay.open, {}
        for value, close in closing.values():
            close(value)
        pending, stay.pending, stay.held_bytes = stay.pending, [], 0
        _deliver(pending)
        while stay.actions:
            stay.actions.pop()()


def _device_arrays(pending: list[_Pending]) -> Iterator[Block]:
    blocks = (block for entry in pending for block in entry.arrays if on_device(block))
    return (array for block in blocks for array in arrays_in(block))


def _deliver(pending: list[_Pending]) -> None:
    by_device: dict[int, dict[int, Block]] = defaultdict(dict)
    for array in _device_arrays(pending):
        by_device[array.device.id][id(array)] = array
    copies: dict[int, HostArray] = {}
    for by_id in by_device.values():
        copies |= zip(by_id, _together([*by_id.values()]))

    def copy_of(block: Any) -> Any:
        if isinstance(block, Filtered):
            return copy_of(block.values)[copy_of(block.keep)]
        return copies.get(id(block), block)

    for use, arrays in pending:
        use(*map(copy_of, arrays))


def _together(arrays: list[Block]) -> Iterator[HostArray]:
    with beside(*arrays):
        parts = [flattened(array).view(np.uint8) for array in arrays]
        joined = namespace(parts[0]).concatenate(parts).get()
    pieces = np.split(joined, list(accumulate(part.size for part in parts[:-1])))
    return (piece.copy().view(a.dtype).reshape(a.shape) for piece, a in zip(pieces, arrays))
