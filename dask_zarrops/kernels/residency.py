"""Keeping a task's tables and results on the GPU, so that the host waits for it only at the end.

A device reads a block in far less time than one blocking copy takes. Outside ``staying``, or for
arrays on the host, everything here happens at once.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import Block, HostArray, flattened, namespace, on_device, to_host

_MAX_PENDING_BYTES = 64 << 20


class _Pending(NamedTuple):
    use: Callable[..., object]
    arrays: tuple[Any, ...]


@dataclass
class _Stay:
    streams: dict[int, Any] = field(default_factory=dict)
    constants: dict[tuple[int, int], tuple[HostArray, Block]] = field(default_factory=dict)
    totals: dict[object, Block] = field(default_factory=dict)
    pending: list[_Pending] = field(default_factory=list)
    pending_bytes: int = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stay: _Stay | None = None
        self.streams: dict[object, Any] = {}
        """CuPy pools memory by stream, so a new stream for every task would strand some each time."""


_thread = _PerThread()


@contextmanager
def staying() -> Iterator[None]:
    """Keep results on the device for one task, which must ``copy_back`` before it reads them."""
    outer, _thread.stay = _thread.stay, (stay := _Stay())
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


def finished(block: Block) -> Block:
    """The block, once its device is done with it, for use from another stream or device."""
    if on_device(block):
        with beside(block):
            namespace(block).cuda.get_current_stream().synchronize()
    return block


def uploaded(constant: HostArray, like: Block) -> Block:
    """A copy of a host array on the device of ``like``. It is sent only once in a task."""
    known = _thread.stay.constants if _thread.stay else {}
    if (key := (id(constant), like.device.id)) not in known:
        known[key] = constant, namespace(like).asarray(constant)
    return known[key][1]


@contextmanager
def total_for(state: HostArray, like: Block, merge: np.ufunc = np.add) -> Iterator[Block]:
    """An array on the block's device for kernels to add to, which is later merged into the state."""
    cupy, known = namespace(like), _thread.stay.totals if _thread.stay else {}
    key = state.ctypes.data, state.shape, like.device.id
    if is_new := key not in known:
        known[key] = cupy.zeros(state.shape, state.dtype) if merge is np.add else cupy.array(state)
    total = known[key]
    yield total
    if is_new:
        when_copied(lambda found: merge(state, found, out=state), total)


def when_copied(use: Callable[..., object], *arrays: Any) -> None:
    """Call ``use`` with the arrays on the host, now or at ``copy_back``. Nothing may change them."""
    if not any(map(on_device, arrays)):
        use(*arrays)
    elif stay := _thread.stay:
        stay.pending.append(_Pending(use, arrays))
        stay.pending_bytes += sum(array.nbytes for array in filter(on_device, arrays))
        if stay.pending_bytes > _MAX_PENDING_BYTES:
            copy_back()
    else:
        use(*map(to_host, arrays))


def copy_back() -> None:
    """Bring all that is pending to the host, in one copy from each device."""
    if not (stay := _thread.stay) or not stay.pending:
        return
    pending, stay.pending, stay.totals, stay.pending_bytes = stay.pending, [], {}, 0
    by_device: dict[int, list[Block]] = defaultdict(list)
    for array in (array for own in pending for array in filter(on_device, own.arrays)):
        by_device[array.device.id].append(array)
    copies = {id(a): copy for own in by_device.values() for a, copy in zip(own, _together(own))}
    for use, arrays in pending:
        use(*(copies.get(id(array), array) for array in arrays))


def _together(arrays: list[Block]) -> Iterator[HostArray]:
    with beside(*arrays):
        parts = [flattened(array).view(np.uint8) for array in arrays]
        joined = namespace(parts[0]).concatenate(parts).get()
    pieces = np.split(joined, list(accumulate(part.size for part in parts[:-1])))
    return (own.copy().view(a.dtype).reshape(a.shape) for own, a in zip(pieces, arrays))
