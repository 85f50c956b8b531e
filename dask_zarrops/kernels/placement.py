"""Putting blocks where ``zarrops.device`` says they are reduced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, namespace, on_device, to_host
from dask_zarrops.kernels.launch import require_cupy


class Placement:
    """One task's route from flat blocks to kernels. Made in the task, where the GPU would be."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._pending: tuple[Block, Callable[[Block], None]] | None = None
        if device == "gpu":
            self._cupy = require_cupy()
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
            self._pinned: Any = np.empty(0, np.uint8)

    def send(self, values: Block, use: Callable[[Block], None]) -> None:
        """Have ``use`` called with the values, now or by the next ``send`` or ``drain``.

        An upload runs from a pinned buffer on a stream of its own, so that the copy overlaps
        with the decoding of the next chunk.
        """
        if self._device == "cpu":
            use(to_host(values))
        elif self._device == "auto" or on_device(values) or values.itemsize > 8:
            use(values)
        elif values.size:
            self.drain()
            if self._pinned.size < values.nbytes:
                memory = self._cupy.cuda.alloc_pinned_memory(values.nbytes)
                self._pinned = np.frombuffer(memory, np.uint8, values.nbytes)
            staged = self._pinned[: values.nbytes].view(values.dtype)
            staged[:] = values
            # The pool may hand back memory that a kernel on the current stream is still reading.
            uploaded = self._cupy.empty(values.size, values.dtype)
            self._stream.wait_event(self._cupy.cuda.get_current_stream().record())
            uploaded.set(staged, stream=self._stream)
            self._pending = uploaded, use

    def drain(self) -> None:
        if self._pending is not None:
            (uploaded, use), self._pending = self._pending, None
            self._stream.synchronize()
            use(uploaded)

    def together(self, columns: list[Block]) -> list[Block]:
        """Blocks that one kernel needs side by side, all on the device if any is."""
        resident = [column for column in columns if on_device(column)]
        if self._device == "cpu" or not (resident or self._device == "gpu"):
            return [to_host(column) for column in columns]
        cupy = namespace(resident[0]) if resident else self._cupy
        return [cupy.asarray(column) for column in columns]
