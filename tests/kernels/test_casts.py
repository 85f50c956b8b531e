from decimal import Decimal
from itertools import product

import numpy as np
import pytest

import dask_zarrops as zo
from dask_zarrops.kernels.casts import LossyCastError, cast
from tests.support.arrays import REAL_DTYPES, noise

TEXT = np.dtypes.StringDType()


@pytest.mark.parametrize(("source", "target"), list(product(REAL_DTYPES, repeat=2)))
def test_every_pair_of_real_dtypes_against_python_numbers(source, target):
    target = np.dtype(target)
    edges = np.array([2.0**n + d for n in (7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, 0)])
    with np.errstate(all="ignore"):
        values = [*np.unique(noise(300, source, wild=True))[::3], *edges.astype(source)]
        for value in map(np.atleast_1d, values):
            plain = value.astype(target)
            finite_alike = np.isinf(plain[0]) == np.isinf(value[0])
            if finite_alike if target.kind == "f" else plain.item() == value.item():
                np.testing.assert_array_equal(cast(value, target), plain, strict=True)
            else:
                with pytest.raises(LossyCastError):
                    cast(value, target)


@pytest.mark.parametrize(
    ("values", "dtype", "fits"),
    [
        (np.array([1 + 2j]), "f8", False),
        (np.array([1 + 0j]), "i1", True),
        (np.array([complex(np.inf, 1e300)]), "c8", False),
        (np.array([0.1 + 0.1j]), "c8", True),
        (np.array(["2020-01-01T12:34:56"], "M8[s]"), "M8[D]", False),
        (np.array(["2020-01-01", "NaT"], "M8[s]"), "M8[D]", True),
        (np.array(["3000-01-01"], "M8[s]"), "M8[ns]", False),
        (np.array([90], "m8[s]"), "m8[m]", False),
        (np.array([-1], "m8[s]"), "u8", False),
        (np.array([5], "m8[s]"), "i1", True),
        (np.array([0.5]), "m8[s]", False),
        (np.array(["abcdef"], object), "U3", False),
        (np.array(["abc"], object), "U3", True),
        (np.array(["abcdef"]), "S3", False),
        (np.array(["é"]), "S3", False),
        (np.array(["abcdef"], TEXT), "U3", False),
        (np.array([b"abcdef"]), "U3", False),
        (np.array([12345]), "U3", False),
        (np.array([0.1, 2**70], object), "f4", True),
        (np.array([2**70], object), "i8", False),
        (np.array([Decimal("0.5")], object), "i8", False),
        (np.array([(1, 0.1)], "i8,f8"), "i1,f4", True),
        (np.array([(300, 0.1)], "i8,f8"), "i1,f4", False),
    ],
    ids=str,
)
def test_other_kinds(values, dtype, fits):
    if fits:
        assert cast(values, np.dtype(dtype)).dtype == dtype
    else:
        with pytest.raises(LossyCastError):
            cast(values, np.dtype(dtype))


def test_the_fill_check_follows_the_same_rule():
    assert not zo.is_fill(np.full(3, np.inf, "f4"), 1e300)
    assert zo.is_fill(np.full(3, 0.1, "f4"), 0.1)
    assert not zo.is_fill(np.full(3, "2020-01-01", "M8[D]"), "2020-01-01T12")
    assert zo.is_fill(np.full(3, "2020-01-01", "M8[D]"), "2020")
