"""Checking each computed block and making it ready to store."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any

import numpy as np

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.kernels.casts import as_declared, cast
from dask_zarrops.write.sizes.tiling import Runs


@dataclass(frozen=True, eq=False)
class Conversion:
    """Turns a block as Dask computes it into plain values of the target's dtype."""

    declared: DType
    dtype: DType
    fill: Any
    masked_as: Any = None
    """What masked elements are stored as. With None, they are an error."""

    def __call__(self, block: Any, expected: Sequence[Any] | None) -> Runs:
        """Return a block's values and its checked extent. A lazy array-like is read here, once."""
        values = as_declared(block.values if isinstance(block, Runs) else block, self.declared)
        extent = block.lengths if isinstance(block, Runs) else tuple(values.shape)
        if expected is not None and (
            len(extent) != len(expected)
            or any(n != m and not isnan(m) for n, m in zip(extent, expected))
        ):
            sizes = (
                f"{sum(extent)} values where {sum(expected)}"
                if isinstance(block, Runs)
                else f"shape {extent} where {tuple(expected)}"
            )
            raise DataChangedError(
                f"a block has {sizes} had been resolved: the graph gives other sizes each time it "
                'is evaluated, as a random mask does. Pass sizes="stage" to evaluate it only once, '
                "without calling compute_chunk_sizes first"
            )
        masked = np.ma.getmask(values) if np.ma.isMaskedArray(values) else np.ma.nomask
        if masked is np.ma.nomask or not masked.any():
            data = values.data if np.ma.isMaskedArray(values) else values
            return Runs(cast(data, self.dtype), extent)
        if self.masked_as is None:
            raise ValueError(
                f"some elements are masked, and nothing marks them as missing in {self.dtype}; pass "
                "the fill_value that should stand for them, or write floats, which have NaN"
            )
        filled = np.full(values.shape, cast(np.array([self.masked_as]), self.dtype)[0], self.dtype)
        filled[~masked] = cast(np.ma.getdata(values)[~masked], self.dtype)
        return Runs(filled, extent)
