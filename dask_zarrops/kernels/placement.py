"""Putting blocks where ``zarrops.device`` says they are reduced."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import Block, namespace, on_device, to_host
from dask_zarrops.kernels.cuda.launch import check_toolkit, require_cupy
from dask_zarrops.kernels.residency import beside, finished


class Placement:
    """One task's route from batches to kernels. Made in the task, where the GPU would be."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.uploads = device == "gpu"
        """Whether blocks on the host are sent to a GPU."""
        self._pending: tuple[Batch, Callable[[Batch], None]] | None = None
        self._here: Block = None
        """Stands for the device that host blocks are sent to."""
        if self.uploads:
            self._cupy = require_cupy()
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
            self._here = self._cupy.empty(0, np.uint8)
            check_toolkit(self._here)
            self._pinned: Any = np.empty(0, np.uint8)

    def send(self, batch: Batch, use: Callable[[Batch], None]) -> None:
        """Have ``use`` called with the batch, now or by the next ``send`` or ``drain``."""
        if self._device == "auto" and not any(map(on_device, batch.arrays)):
            use(batch)
        elif self._device == "cpu" or batch.values.dtype.itemsize > 8 or batch.labels is not None:
            use(batch.mapped(to_host))
        elif batch.is_plain and not on_device(batch.values):
            self._upload(batch, use)
        else:
            with beside(*batch.arrays, self._here):
                use(batch.mapped(require_cupy().asarray))

    def drain(self) -> None:
        if self._pending is not None:
            (batch, use), self._pending = self._pending, None
            self._stream.synchronize()
            with beside(batch.values):
                use(batch)

    def together(self, blocks: list[Block]) -> list[Block]:
        """Blocks that one expression may need side by side, all on the device if any is."""
        resident = [block for block in blocks if on_device(block)]
        if self._device == "cpu" or not resident:
            return [to_host(finished(block)) for block in blocks]
        check_toolkit(resident[0])
        for block in resident:
            if block.device.id != resident[0].device.id:
                finished(block)
        with beside(*resident):
            return [namespace(resident[0]).asarray(block) for block in blocks]

    def _upload(self, batch: Batch, use: Callable[[Batch], None]) -> None:
        """From a pinned buffer on a stream of its own, to overlap with decoding the next chunk."""
        self.drain()
        values = batch.values
        if self._pinned.size < values.nbytes:
            memory = self._cupy.cuda.alloc_pinned_memory(values.nbytes)
            self._pinned = np.frombuffer(memory, np.uint8, values.nbytes)
        staged = self._pinned[: values.nbytes].view(values.dtype).reshape(values.shape)
        staged[...] = values
        # The pool may hand back memory that a kernel on the current stream is still reading.
        with beside(self._here):
            copy = self._cupy.empty(values.shape, values.dtype)
            self._stream.wait_event(self._cupy.cuda.get_current_stream().record())
            copy.set(staged, stream=self._stream)
        self._pending = replace(batch, columns=(copy,)), use
