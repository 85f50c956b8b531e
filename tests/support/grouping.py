"""Labels of every kind, and NumPy's answer for each group."""

import warnings

import numpy as np
from skimage.measure import regionprops_table

LABEL_KINDS = {
    "small": lambda codes: codes.astype("u1"),
    "signed": lambda codes: codes.astype("i2") - 2,
    "sparse": lambda codes: np.array([3, 2**64 - 1, 2**63, 2**53 + 1, 2**53, 0], "u8")[codes],
    "bool": lambda codes: codes % 2 == 0,
    "float": lambda codes: np.array([0.1, np.nan, -0.0, 0.0, np.inf, -7], "f4")[codes],
    "text": lambda codes: np.array(["b", "", "a", "é", "ab", "B"])[codes],
    "dates": lambda codes: np.array(["2001", "NaT", "1960", "2002", "2003", "1999"], "M8[s]")[
        codes
    ],
}


def codes_for(shape, seed, run):
    """From 0 to 5, in runs that pay no heed to chunks."""
    size = int(np.prod(shape))
    return np.random.default_rng(seed).integers(0, 6, size).repeat(run)[:size].reshape(shape)


def by_group(function, data, by, axes, labels, valid=True):
    """``function`` of each group's values in each cell: the kept axes, the groups, and its own."""
    kept = [axis for axis in range(data.ndim) if axis not in axes]
    rows, marks = (
        np.broadcast_to(array, data.shape).transpose(*kept, *axes).reshape(-1, by.size)
        for array in (data, valid)
    )
    members = [np.ma.filled(by.ravel() == label, False) for label in labels]
    with warnings.catch_warnings(action="ignore"):
        found = [[function(row[own & mark]) for own in members] for row, mark in zip(rows, marks)]
    found = np.array(found)
    return found.reshape(*(data.shape[axis] for axis in kept), len(labels), *found.shape[2:])


def or_nan(function, shape=()):
    return lambda values: function(values) if values.size else np.full(shape, np.nan)


def blobs(shape, count, seed=0):
    """Overlapping boxes with sparse labels, on a background of zeros."""
    random, labels = np.random.default_rng(seed), np.zeros(shape, "i4")
    for label in random.choice(5000, count, replace=False):
        corner = [random.integers(length) for length in shape]
        labels[tuple(slice(at, at + random.integers(1, 7)) for at in corner)] = label
    return labels


def assert_like_skimage(found, labels, image):
    names = ["label", "area", "bbox", "centroid"]
    if image is not None:
        names += [f"intensity_{name}" for name in ("mean", "std", "min", "max")]
    expected = regionprops_table(labels, image, names)
    assert list(found) == list(expected)
    for name, column in expected.items():
        np.testing.assert_allclose(
            found[name], column, rtol=1e-12, atol=1e-12, err_msg=name, strict=True
        )
