"""Putting blocks where ``zarrops.device`` says they are reduced."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    namespace,
    on_device,
    suits_device,
    to_host,
)
from dask_zarrops.kernels.cuda.labels import BlockLabels
from dask_zarrops.kernels.cuda.launch import check_toolkit, require_cupy
from dask_zarrops.kernels.cuda.residency import beside, make_room, staying

_TASKS_OF_DEVICE_MEMORY = 8
"""A task's blocks on a GPU, and the uploads that it holds there, may be this many ``task-memory``."""
_GROUPED_VALUES = 1 << 24
"""A batch by group makes several 64-bit arrays of its size, so on a device it has at most this many."""


def blocks_per_task(
    settings: Settings,
    dtypes: Sequence[DType],
    block_size: int,
    are_on_device: bool,
    may_upload: bool,
) -> int:
    """Return how many of Dask's blocks a task should take: several, if a GPU will reduce them."""
    is_uploaded = settings.device == "gpu" and may_upload
    is_on_gpu = settings.device != "cpu" and (are_on_device or is_uploaded)
    if not (is_on_gpu and all(map(suits_device, dtypes))):
        return 1
    size = block_size * sum(dtype.itemsize for dtype in dtypes)
    fits = _TASKS_OF_DEVICE_MEMORY * settings.task_bytes // max(1, size)
    return max(1, min(settings.split_every, fits))


class Placement:
    """One task's route from batches to kernels. Made in the task, where the GPU would be."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.uploads = settings.device == "gpu"
        """Whether blocks on the host are sent to a GPU."""
        if self.uploads:
            self._cupy = require_cupy()
            self._here = self._cupy.empty(0, np.uint8)
            """Stands for the device that host blocks are sent to."""
            check_toolkit(self._here)
        self.task_labels: BlockLabels | None = None

    def task(self) -> AbstractContextManager[None]:
        """Keep results on their device until ``Backend.settle``."""
        return staying(_TASKS_OF_DEVICE_MEMORY * self._settings.task_bytes)

    def expect(self, blocks: Iterable[Block], labels: Sequence[Block]) -> None:
        """Note all of a grouped task's blocks, and those of them that are its labels."""
        if any(map(on_device, blocks)):
            self.task_labels = BlockLabels(labels)

    def batch_size(self, blocks: Iterable[Block]) -> int | None:
        """Return the most elements of these blocks to reduce at once; None if they are on the host."""
        if not any(map(on_device, blocks)):
            return None
        return _GROUPED_VALUES if self.task_labels else sys.maxsize

    def send(self, batch: Batch, use: Callable[[Batch], None]) -> None:
        """Call ``use`` with the batch, on a GPU if it should be. Its arrays are free afterwards."""
        if on_device(batch.values) or not (self.uploads and _gains_by_upload(batch)):
            return use(batch)
        with beside(self._here):
            use(batch.mapped(self._uploaded))
        make_room()

    @contextmanager
    def together(self, blocks: list[Block]) -> Iterator[list[Block]]:
        """Work on blocks that one expression may need side by side, all on the device if any is."""
        first = next(filter(on_device, blocks), None)
        if self._settings.device == "cpu" or first is None or not _all_suit_device(blocks):
            yield list(map(_downloaded, blocks))
            return
        check_toolkit(first)
        blocks = [_moved(block, first) for block in blocks]
        with beside(first):
            yield blocks

    def _uploaded(self, array: HostArray) -> Block:
        """Upload through a pinned copy, which CuPy keeps until it is sent, so that decoding can go on."""
        memory = self._cupy.cuda.alloc_pinned_memory(array.nbytes)
        staged = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        staged[...] = array
        return self._cupy.asarray(staged)


def _gains_by_upload(batch: Batch) -> bool:
    """Whether a batch suits a GPU: samples would only come back, and labels are looked up on the host."""
    return batch.labels is None and batch.place is None and _all_suit_device(batch.arrays)


def _all_suit_device(blocks: list[Block]) -> bool:
    return all(suits_device(block.dtype) for block in blocks)


def _downloaded(block: Block) -> HostArray:
    with beside(block):
        return to_host(block)


def _moved(block: Block, like: Block) -> Block:
    """The block on another's device. The two devices wait for each other, and the host for neither."""
    cupy = namespace(like)
    if not on_device(block) or block.device.id == like.device.id:
        with beside(like):
            return cupy.asarray(block)
    with beside(block):
        compact = block if block.flags.c_contiguous else block.copy()
        there = cupy.cuda.get_current_stream()
        is_ready = there.record()
    with beside(like):
        here = cupy.cuda.get_current_stream()
        here.wait_event(is_ready)
        copy = cupy.asarray(compact)
        there.wait_event(here.record())  # Before its memory is used again.
        return copy
