"""What every back end must do with a batch and the cells that it goes to, against NumPy."""

import numpy as np
import pytest

from dask_zarrops.kernels.batches import Batch, Moments, Targets
from dask_zarrops.kernels.generic.cells import worst
from tests.support.arrays import assert_same, noise

SHAPES = [(6, 10, 140), (5, 70, 3), (5, 70, 2)]
KEPT = [(), (0,), (2,), (1, 2), (0, 2), (0, 1)]

pytestmark = [
    pytest.mark.parametrize("dtype", ["u1", "i4", "f4"]),
    pytest.mark.parametrize("is_plain", [True, False]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def batches(xp, dtype, is_plain, wild=False):
    return (case for shape in SHAPES for case in batches_of(shape, xp, dtype, is_plain, wild))


def batches_of(whole, xp, dtype, is_plain, wild):
    """Into a box of a larger tile, with the values, the condition and the weights that it stands for."""
    values = noise(whole, dtype, wild=wild)
    if values.dtype.kind == "f":
        values[noise(whole, "u1", 1) > 50] = values[0, 0] = np.nan
        values.view("u4")[1, 1, -1] = 0x7FA00000  # A signalling NaN.
    where = np.array(True) if is_plain else ~noise((whole[0], 1, whole[2]), "?", 2)
    weights = np.array(1) if is_plain else noise((1, whole[1], 1), "u1", 3)
    for kept in KEPT:
        shape = tuple(n if axis in kept else 1 for axis, n in enumerate(whole))
        corner = tuple(2 * (axis in kept and axis < 2) for axis in range(3))
        targets = Targets(tuple(map(sum, zip(shape, corner))), corner, shape)
        extras = () if is_plain else (xp.asarray(where), xp.asarray(weights))
        over = {"axis": tuple({0, 1, 2} - set(kept)), "keepdims": True}
        full = (np.broadcast_to(array, whole) for array in (where, weights))
        yield Batch((xp.asarray(values),), whole, targets, *extras), over, values, *full


@pytest.mark.parametrize("skipna", [False, True])
def test_sums(xp, kernels, dtype, is_plain, skipna):
    for batch, over, values, where, weights in batches(xp, dtype, is_plain):
        totals, counts = np.zeros((2, np.prod(batch.targets.tile)), "f8" if dtype == "f4" else "i8")
        kernels.add_sums(batch, totals, counts, skipna)
        present = (values == values) | (not skipna)
        terms = np.where(present, values, 0).astype(totals.dtype) * weights
        np.testing.assert_allclose(
            batch.targets.view_of(totals), terms.sum(where=where, **over), atol=1e-9
        )
        assert (batch.targets.view_of(counts) == weights.sum(where=where & present, **over)).all()
        kernels.add_sums(batch, None, alone := np.zeros(counts.size, "i8"), skipna)
        assert (alone == counts).all()
        assert counts.sum() == batch.targets.view_of(counts).sum()


@pytest.mark.parametrize("skipna", [False, True])
def test_moments(xp, kernels, dtype, is_plain, skipna):
    for batch, over, values, where, weights in batches(xp, dtype, is_plain):
        state = Moments(*np.zeros((3, np.prod(batch.targets.tile))))
        for _ in range(2):
            kernels.add_moments(batch, state, skipna)
        over["where"] = where & ((values == values) | (not skipna))
        mean = (values.astype(float) * weights).sum(**over) / weights.sum(**over).clip(1)
        found = state.within(batch.targets)
        assert (found.weights == 2 * weights.sum(**over)).all()
        np.testing.assert_allclose(
            found.squares, 2 * (weights * (values - mean) ** 2).sum(**over), atol=1e-8
        )


@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("greatest", [False, True])
def test_extremes(xp, kernels, dtype, is_plain, skipna, greatest):
    for batch, over, values, where, _ in batches(xp, dtype, is_plain, wild=True):
        skips, start = skipna and dtype == "f4", worst(values.dtype, greatest)
        state = np.full(np.prod(batch.targets.tile), np.nan if skips else start, dtype)
        kernels.add_extremes(batch, state, greatest, skips)
        valid = where & ((values == values) | (not skips))
        expected = (np.max if greatest else np.min)(values, where=valid, initial=start, **over)
        assert_same(
            batch.targets.view_of(state),
            np.where(valid.any(**over), expected, np.nan) if skips else expected,
        )
