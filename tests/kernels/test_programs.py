"""A program's steps give NumPy's bits, for windows of any shape and strides."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xarray.coding import variables

from dask_zarrops.frontends.graph.layers.reads import with_gaps
from dask_zarrops.kernels.cpu.compiling import compiled
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program
from dask_zarrops.kernels.cpu.programs.registers import Register


@compiled()
def _scatter(rows, starts, out):
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            out[np.int64(starts[row]) + i] = rows[row, i]


def by_program(step, *windows):
    shape = np.broadcast_shapes(*(window.shape for window in windows))
    program = Program(len(shape))
    result = step(*(Register.of_windows(program, window.dtype) for window in windows))
    out = np.empty(shape, result.dtype)
    starts = program.numbers(Offsets(0, [stride // out.itemsize for stride in out.strides], {}))
    bits = out.reshape(-1).view(f"u{out.itemsize}")
    program.call(_scatter, Register(program, result.word, bits.dtype).rows(), starts, bits)
    program.run(list(map(range, shape)), windows)
    return out


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[theirs == 0]))


def values(dtype, seed, size=9001):
    found = (np.random.default_rng(seed).normal(size=size) * 50).astype("f8")
    if np.dtype(dtype).kind == "f":
        found[::11], found[1::13], found[2::17], found[3::19] = np.nan, np.inf, -0.0, 7
    return found.astype("i8").astype(dtype) if np.dtype(dtype).kind in "iu" else found.astype(dtype)


STEPS = {
    "arithmetic": lambda a, b: (a - 2) * b / 3 + 0.1,
    "floors": lambda a, b: a // b + a % 7,
    "square": lambda a, b: (a - b) ** 2,
    "comparisons": lambda a, b: (a > b) & (b <= 5) | ~(a != 7),
    "functions": lambda a, b: np.exp(np.sin(a / 9)) + np.hypot(a, b.astype("f4")),
    "where": lambda a, b: np.where(np.isnan(a), 0, np.where(b, a, np.float32(np.nan))),
    "clip": lambda a, b: np.clip(a, 0, None) + np.clip(b, 1, 20) + np.clip(a, None, b),
    "casts": lambda a, b: a.astype(bool).astype("u1") + b.astype("f8"),
    "a typed constant": lambda a, b: a * np.float64(0.1) - np.array([3], "i2") * b,
    "unpacking": lambda a, b: variables._scale_offset_decoding(a, np.float64(0.01), 273.15, "f4"),
    "gaps": lambda a, b: with_gaps(a, {7, np.int16(9)}, np.nan, np.dtype("f4")),
}


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f8", "i2"), ("u1", "i2")])
@pytest.mark.parametrize("name", STEPS)
def test_steps_have_numpys_bits(name, dtypes):
    a, b = values(dtypes[0], 0), values(dtypes[1], 1)
    with np.errstate(all="ignore"):
        assert_same_bits(by_program(STEPS[name], a, b), STEPS[name](a, b))


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("gaps", [set(), {7}, {7, np.float32(9)}])
def test_gaps_are_marked_as_xarray_marks_them(dtype, gaps):
    arguments = values(dtype, 0), gaps, np.nan, np.dtype("f4")
    assert_same_bits(with_gaps(*arguments), variables._apply_mask(*arguments))


def test_any_byte_but_zero_is_true():
    flags = np.array([0, 1, 255, 2], "u1").view(bool)
    np.testing.assert_array_equal(by_program(lambda a: a.astype("u1"), flags), [0, 1, 1, 1])


@pytest.mark.parametrize(
    "step",
    [
        lambda a: a**0.5,
        lambda a: np.power(a.astype(bool).astype("u1"), -1),
        lambda a: a.astype("i4"),
        lambda a: a.astype("f2"),
        lambda a: a * 1j,
        lambda a: a.astype(bool).astype("u1") < 300,
        np.nan_to_num,
        np.asarray,
        bool,
    ],
)
def test_a_step_that_might_differ_is_refused(step):
    with pytest.raises((TypeError, OverflowError)):
        step(Register.of_windows(Program(1), np.dtype("f4")))


@given(st.lists(st.sampled_from([1, 2, 5, 70, 4100]), min_size=1, max_size=4), st.data())
def test_any_strides(shape, data):
    shape = [
        min(length, 5) if np.prod(shape[:a]) > 300 else length for a, length in enumerate(shape)
    ]

    def window(dtype):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 1, 2, -1, 0])) for _ in shape]
        whole = values(dtype, 0, np.prod([n * abs(step) or 1 for n, step in zip(shape, steps)]))
        whole = whole.reshape([shape[a] * abs(steps[a]) or 1 for a in order])
        own = whole.transpose(np.argsort(order))[tuple(slice(None, None, s or 1) for s in steps)]
        return np.broadcast_to(own, shape)

    a, b = window("f4"), window(data.draw(st.sampled_from(["u1", "i2", "f8"])))
    with np.errstate(all="ignore"):
        assert_same_bits(by_program(operator.sub, a, b), a - b)
