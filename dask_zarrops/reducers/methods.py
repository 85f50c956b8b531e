"""NumPy's thirteen quantile methods, as the ranks to find and how to blend their values.

The arithmetic is done in NumPy's order, because that decides the last bit of the result.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, bits_of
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
        given = np.array(q)
        if given.dtype.kind not in "iuf" or not np.all((given >= 0) & (given <= scale)):
            raise ValueError(f"q must be in the range [0, {scale}], not {q!r}")
        given = given.astype(np.int64) if given.dtype.kind != "f" else given
        return cls(
            np.asarray(given / scale) if scale > 1 else given, method, type(q) in (int, float)
        )

    def ranks(self, size: int) -> HostArray:
        """For each q, the two ranks to blend, as an array of shape (2, q.size)."""
        position, _ = self._positions(size)
        below = np.floor(position).astype(np.int64) if position.dtype.kind == "f" else position
        above = below + 1 if position.dtype.kind == "f" else below
        if self.method == MEDIAN:
            above = below + (size % 2 == 0)
        return np.clip([below, above], 0, size - 1)

    def blended(self, size: int, values: HostArray) -> HostArray:
        """The quantiles, from the values at ``ranks(size)``, which may have cells before q."""
        _, weight = self._positions(size)
        if weight is None:
            return values[0]
        values = values.view(countable(values.dtype))
        if self.method == MEDIAN:
            return values[: 2 - size % 2].mean(axis=0)
        low, high = values
        # NumPy lets this difference wrap round for signed integers; unsigned, it cannot.
        gap = bits_of(high) - bits_of(low) if values.dtype.kind == "i" else high - low
        share = float(weight[0]) if self.weak else weight
        return np.where(weight >= 0.5, high - gap * (1 - share), low + gap * share)

    def dtype_for(self, dtype: DType) -> DType:
        return self.blended(2, np.zeros((2, self.q.size), dtype)).dtype

    def _positions(self, size: int) -> tuple[HostArray, HostArray | None]:
        """Fractional ranks and the upper neighbour's weight, or whole ranks and None."""
        q, method = self.q.reshape(-1), self.method
        if method in _ROUNDINGS or (method == "linear" and q.dtype.kind == "i"):
            return _ROUNDINGS.get(method, np.floor)((size - 1) * q).astype(np.int64), None
        q = q.astype(float) if q.dtype.kind == "i" else q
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
            position = 0.5 * (np.floor((size - 1) * q) + np.ceil((size - 1) * q))
        else:
            position = (size - 1) * q
        weight = position - np.floor(position)
        if method == "averaged_inverted_cdf":
            weight = np.where(weight == 0, 0.5, 1.0).astype(q.dtype)
        return position, weight
