"""NumPy's thirteen quantile methods, as the ranks to find and how to blend their values.

The arithmetic is done in NumPy's order, because that decides the last bit of the result.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, bits_of, host_values
from dask_zarrops.reducers.bins import countable

_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.around}
METHODS = (
    *("linear", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "closest_observation"),
    *_ROUNDINGS,
    *_PLOTTING_POSITIONS,
)
MEDIAN = "median"
"""``np.median`` takes the mean of the middle values, which can differ from any quantile."""
WEIGHTED_MEAN = "weighted mean"
"""The linear method as Dask and numbagg have it: in float64, and blind to a neighbour of no weight."""

Sizes: TypeAlias = int | HostArray
"""The number of values, or a column with that of each cell."""


@dataclass(frozen=True, eq=False)
class Quantiles:
    q: HostArray
    method: str
    weak: bool = False
    """Whether ``q`` was a Python number, which does not widen float32 data."""

    @classmethod
    def checked(cls, q: Any, method: str, scale: int = 1) -> "Quantiles":
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; not {method!r}")
        numbers = np.array(q := host_values(q))
        if numbers.dtype.kind not in "iuf" or not np.all((numbers >= 0) & (numbers <= scale)):
            raise ValueError(f"q must be in the range [0, {scale}], not {q!r}")
        numbers = numbers.astype(np.int64) if numbers.dtype.kind != "f" else numbers
        return cls(
            np.asarray(numbers / scale) if scale > 1 else numbers, method, type(q) in (int, float)
        )

    @classmethod
    def middle(cls, method: str = "linear") -> "Quantiles":
        return cls(np.array(0.5), MEDIAN) if method == "linear" else cls.checked(0.5, method)

    def ranks(self, size: Sizes) -> HostArray:
        """For each q, the two ranks to blend: of shape (2, q.size), or (2, cells, q.size)."""
        position, _ = self._positions(size)
        below = np.floor(position).astype(np.int64) if position.dtype.kind == "f" else position
        above = below + 1 if position.dtype.kind == "f" else below
        if self.method in (MEDIAN, WEIGHTED_MEAN):
            above = np.ceil(position).astype(np.int64)
        return np.clip([below, above], 0, np.maximum(size - 1, 0))

    def blended(self, size: Sizes, values: HostArray) -> HostArray:
        """The quantiles, from the values at ``ranks(size)``."""
        _, weight = self._positions(size)
        if weight is None:
            return values[0]
        values = values.view(countable(values.dtype))
        low, high = values
        if self.method == MEDIAN:
            return np.where(size % 2, values[:1].mean(axis=0), values.mean(axis=0))
        if self.method == WEIGHTED_MEAN:
            return np.where(low == high, low, high * weight + low * (1 - weight))
        # NumPy lets this difference wrap round for signed integers; unsigned, it cannot.
        gap = bits_of(high) - bits_of(low) if values.dtype.kind == "i" else high - low
        dtype = np.result_type(gap, 0.5) if self.weak else weight.dtype
        share, rest = weight.astype(dtype), (1 - weight).astype(dtype)
        return np.where(weight >= 0.5, high - gap * rest, low + gap * share)

    def dtype_for(self, dtype: DType) -> DType:
        return self.blended(2, np.zeros((2, self.q.size), dtype)).dtype

    def _positions(self, size: Sizes) -> tuple[HostArray, HostArray | None]:
        """Fractional ranks and the upper neighbour's weight, or whole ranks and None."""
        q, method = self.q.reshape(-1), self.method
        is_whole = method in _ROUNDINGS or (method == "linear" and q.dtype.kind == "i")
        q = q.astype(float) if q.dtype.kind == "i" and not is_whole else q
        # In q's dtype, as NumPy's Python integer would be.
        size, last = (np.asarray(number).astype(q.dtype) for number in (size, size - 1))
        if is_whole:
            return _ROUNDINGS.get(method, np.floor)(last * q).astype(np.int64), None
        if method in ("inverted_cdf", "closest_observation"):
            position = size * q - 1 if method == "inverted_cdf" else size * q - 1 - 0.5
            floor = np.floor(position)
            stays = (position == floor) & ((method == "inverted_cdf") | (floor % 2 == 1))
            return floor.astype(np.int64) + ~stays, None
        if method in _PLOTTING_POSITIONS:
            alpha, beta = _PLOTTING_POSITIONS[method]
            position = size * q + (alpha + q * (1 - alpha - beta)) - 1
        elif method == "averaged_inverted_cdf":
            position = size * q - 1
        elif method == "midpoint":
            position = 0.5 * (np.floor(last * q) + np.ceil(last * q))
        else:
            position = last * q
        weight = position - np.floor(position)
        if method == "averaged_inverted_cdf":
            weight = np.where(weight == 0, 0.5, 1.0).astype(q.dtype)
        return position, weight
