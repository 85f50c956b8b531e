"""The labels of a task that has blocks on a device."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dask_zarrops.kernels.backends import kernels_for
from dask_zarrops.kernels.batches import SlotFinder
from dask_zarrops.kernels.blocks import Block, HostArray, bits_of, flattened, namespace, on_device
from dask_zarrops.kernels.residency import Receiver, beside, copy_back, uploaded
from dask_zarrops.reducers.groups.slots import distinct_labels


class BlockLabels:
    """The ``TaskLabels`` of some blocks, each on the host or on any device."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = [block for block in blocks if block.size]
        self._slots: dict[SlotFinder, HostArray] = {}

    def assign_slots(self, slots_of: SlotFinder) -> bool:
        if slots_of not in self._slots:
            labels = np.concatenate([self._on_devices, *self._on_host])
            self._slots[slots_of] = slots_of(labels, False) if labels.size else np.empty(0, np.intp)
        return bool(self._slots[slots_of].max(initial=-1) >= 0)

    def slots_for(self, labels: Block, slots_of: SlotFinder) -> Block:
        """It searches their bits, since CuPy would take a subnormal label for zero."""
        ordered = bits_of(uploaded(self._on_devices, labels))
        places = namespace(labels).searchsorted(ordered, bits_of(flattened(labels)))
        return uploaded(self._slots[slots_of], labels)[places].reshape(labels.shape)

    @cached_property
    def _on_host(self) -> list[HostArray]:
        return [distinct_labels(block) for block in self._blocks if not on_device(block)]

    @cached_property
    def _on_devices(self) -> HostArray:
        """In the order of their bits."""
        found = [np.empty(0, self._blocks[0].dtype)]
        if not (resident := [*filter(on_device, self._blocks)]):
            return found[0]
        receiver = Receiver(self, lambda values, _: found.append(values))
        for block in resident:
            with beside(block):
                kernels_for(block).distinct(flattened(block), receiver)
        copy_back()
        return np.unique(bits_of(np.concatenate(found))).view(found[0].dtype)
