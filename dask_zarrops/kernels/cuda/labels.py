"""From labels to groups, in a task that has blocks on a device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, SlotFinder
from dask_zarrops.kernels.blocks import (
    Block,
    Filtered,
    HostArray,
    Receiver,
    bits_of,
    flattened,
    namespace,
    on_device,
)
from dask_zarrops.kernels.cuda.listing import distinct
from dask_zarrops.kernels.cuda.residency import beside, copy_back, uploaded
from dask_zarrops.kernels.generic.labels import distinct_labels, runs_of


class BlockLabels:
    """The ``TaskLabels`` of some blocks, each on the host or on any device."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = [block for block in blocks if block.size]
        self._slots: dict[SlotFinder, HostArray] = {}

    def assign_slots(self, slots_of: SlotFinder) -> bool:
        if slots_of not in self._slots:
            labels = np.concatenate([self._on_devices, *self._on_host])
            slots = slots_of(labels, Backend.GENERIC) if labels.size else np.empty(0, np.intp)
            self._slots[slots_of] = slots
        return bool(self._slots[slots_of].max(initial=-1) >= 0)

    def slots_for(self, labels: Block, slots_of: SlotFinder) -> Block:
        """Look labels up by their bits, since CuPy would take a subnormal label for zero."""
        ordered = bits_of(uploaded(self._on_devices, labels))
        places = namespace(labels).searchsorted(ordered, bits_of(flattened(labels)))
        return uploaded(self._slots[slots_of], labels)[places].reshape(labels.shape)

    @cached_property
    def _on_host(self) -> list[HostArray]:
        return [distinct_labels(block) for block in self._blocks if not on_device(block)]

    @cached_property
    def _on_devices(self) -> HostArray:
        """The distinct labels of the blocks on devices, in the order of their bits."""
        parts = [np.empty(0, self._blocks[0].dtype)]
        if not (resident := [*filter(on_device, self._blocks)]):
            return parts[0]
        receiver = Receiver(self, lambda values, _: parts.append(values))
        for block in resident:
            with beside(block):
                distinct(flattened(block), receiver)
        copy_back()
        return np.unique(bits_of(np.concatenate(parts))).view(parts[0].dtype)


def grouped(batch: Batch, slots_of: SlotFinder, by_line: bool = False) -> Batch | None:
    labels, batch = batch.labels, replace(batch, labels=None)
    assert batch.task_labels is not None
    if not batch.task_labels.assign_slots(slots_of):
        return None
    assert labels is not None
    if on_device(labels):
        slots = batch.task_labels.slots_for(labels, slots_of)
    else:
        runs = runs_of(labels, batch, slots_of, False)
        slots = namespace(batch.values).asarray(runs.expanded().astype(np.int32))
    firsts = np.maximum(slots, 0).astype(np.uint32) * np.uint32(prod(batch.targets.tile))
    cells = firsts + batch.targets.numbers(slots).astype(np.uint32)
    return replace(batch, member_cells=Filtered(batch.flat(cells), batch.flat(slots >= 0)))
