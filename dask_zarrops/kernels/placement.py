"""Putting blocks where ``zarrops.device`` says they are reduced."""

from collections.abc import Callable

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import (
    Block,
    HostArray,
    namespace,
    on_device,
    suits_device,
    to_host,
)
from dask_zarrops.kernels.cuda.launch import check_toolkit, require_cupy
from dask_zarrops.kernels.residency import beside, make_room


class Placement:
    """One task's route from batches to kernels. Made in the task, where the GPU would be."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.uploads = device == "gpu"
        """Whether blocks on the host are sent to a GPU."""
        if self.uploads:
            self._cupy = require_cupy()
            self._here = self._cupy.empty(0, np.uint8)
            """Stands for the device that host blocks are sent to."""
            check_toolkit(self._here)

    def send(self, batch: Batch, use: Callable[[Batch], None]) -> None:
        """Call ``use`` with the batch, on a GPU if it should be. Its arrays are free afterwards."""
        if on_device(batch.values) or not (self.uploads and _gains_by_upload(batch)):
            return use(batch)
        with beside(self._here):
            use(batch.mapped(self._uploaded))
        make_room()

    def together(self, blocks: list[Block]) -> list[Block]:
        """Blocks that one expression may need side by side, all on the device if any is."""
        first = next(filter(on_device, blocks), None)
        if self._device == "cpu" or first is None or not _all_suit_device(blocks):
            return [*map(_downloaded, blocks)]
        check_toolkit(first)
        return [_moved(block, first) for block in blocks]

    def _uploaded(self, array: HostArray) -> Block:
        """Through a pinned copy, which CuPy keeps until it is sent, so that decoding can go on."""
        memory = self._cupy.cuda.alloc_pinned_memory(array.nbytes)
        staged = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        staged[...] = array
        return self._cupy.asarray(staged)


def _gains_by_upload(batch: Batch) -> bool:
    """Values that are kept to be sorted would only come back, and labels are looked up on the host."""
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
