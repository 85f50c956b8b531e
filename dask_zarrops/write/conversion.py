"""Checking each computed block and making it ready to store."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any

import numpy as np

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.blocks import Block, DType, as_declared
from dask_zarrops.write.sizes.tiling import Runs


@dataclass(frozen=True, eq=False)
class Conversion:
    """From a block as Dask computes it to plain values of the target's dtype."""

    declared: DType
    dtype: DType
    fill: Any

    def __call__(self, block: Any, expected: Sequence[Any] | None) -> Runs:
        """The values and their extent, which is checked. A lazy array-like is read here, once."""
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
            return Runs(
                stored_as(values.data if np.ma.isMaskedArray(values) else values, self.dtype),
                extent,
            )
        filled = np.full(values.shape, self.fill, self.dtype)
        filled[~masked] = stored_as(np.ma.getdata(values)[~masked], self.dtype)
        return Runs(filled, extent)


def stored_as(values: Block, dtype: DType) -> Block:
    """Values in the target's dtype. Floats may be rounded to floats; any other change is an error."""
    if values.dtype == dtype:
        return values
    if values.size > 1 and not any(values.strides):  # One value, broadcast: keep it that way.
        return np.broadcast_to(stored_as(values[(slice(1),) * values.ndim], dtype), values.shape)
    if values.dtype.kind == "O" and dtype.kind == "T":
        try:
            values = values.astype(np.dtypes.StringDType(coerce=False))
        except ValueError as error:
            raise TypeError("an array of objects can be stored only if all are strings") from error
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    kinds = values.dtype.kind + dtype.kind
    numbers, text = set(kinds) <= set("biuf") and dtype.kind != "f", kinds in ("UU", "SS", "TU")
    if (numbers or text) and not np.can_cast(values.dtype, dtype) and not (cast == values).all():
        raise ValueError(
            f"the {values.dtype} values do not all fit the target's dtype, {dtype}; "
            "convert them with astype first if they are meant to be cut"
        )
    return cast
