import tracemalloc

import numpy as np
import pytest

import dask_zarrops as zo

PAYLOAD_NAN = np.array(0x7FC00001, "u4").view("f4")[()]


@pytest.mark.parametrize(
    ("block", "fill", "expected"),
    [
        (np.full(5, np.nan, "f4"), np.nan, True),
        (np.full(5, PAYLOAD_NAN), np.nan, False),
        (np.full(5, PAYLOAD_NAN), PAYLOAD_NAN, True),
        (np.full(5, 0.1, "f4"), 0.1, True),
        (np.full(5, 7, ">u2"), 7, True),
        (np.full(5, 44, "u1"), 300, False),
        (np.full(5, 255, "u1"), np.int64(-1), False),
        (np.full(5, 255, "u1"), 255, True),
        (np.zeros(5, "u1"), 256, False),
        (np.full(5, -128, "i1"), -128, True),
        (np.full(5, -128, "i1"), 128, False),
        (np.full(5, 127, "i1"), -129, False),
        (np.full(5, 2**64 - 1, ">u8"), 2**64 - 1, True),
        (np.zeros(5, int), 0.5, False),
        (np.zeros(5, int), np.nan, False),
        (np.zeros(5), None, True),
        (np.zeros(5), 1j, False),
        (np.float64(3), 3, True),
        (np.array(3), 4, False),
        (np.zeros((0, 3)), 9, True),
        (np.full(9, 1.5, np.longdouble), 1.5, True),
        (np.array([0, -0.0], np.longdouble), 0, False),
        (np.array(["ab", "ab"]), "ab", True),
        (np.array(["ab", "ab"]), "abc", False),
        (np.array(["", "x"], np.dtypes.StringDType()), "", False),
        (np.array(["", ""], object), "", True),
        (np.array([b"", b""]), b"", True),
        (np.array(["NaT"] * 3, "M8[s]"), np.datetime64("NaT", "s"), True),
        (np.ones(3, np.dtype("u1,(2,)f8", align=True)), (1, (1, 1)), True),
        (np.ones(3, np.dtype("u1,(2,)f8", align=True)), (1, (1, 2)), False),
        (np.ma.array([0, 5, 0], mask=[0, 1, 0]), 0, True),
        (np.ma.array([0, 5, 1], mask=[0, 1, 0]), 0, False),
        (np.broadcast_to(np.int8(2), (10**6, 10**6)), 2, True),
        ([[1, 1], [1, 1]], 1, True),
    ],
)
def test_every_kind_of_block(block, fill, expected):
    assert zo.is_fill(block, fill) is expected


@pytest.mark.parametrize("view", [np.s_[...], np.s_[..., ::2], np.s_[..., 5:-5, :]])
def test_no_large_temporary(view):
    block = np.zeros((1, 1, 16, 512, 512), "u2")[view]
    assert zo.is_fill(block[..., :1], 0)
    tracemalloc.start()
    verdict = zo.is_fill(block, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict
    assert peak < 256 << 10
    block[0, 0, 13, 77, 31] = 1
    assert not zo.is_fill(block, 0)
