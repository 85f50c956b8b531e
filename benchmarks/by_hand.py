"""The experts' jobs as short programs: zarrista feeds a Numba loop in each of a few threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numba
import numpy as np
import pandas as pd
import zarrista

from benchmarks.harness import THREADS

WINDOW = 30
_compiled = numba.njit(nogil=True)


def _opened(path):
    return zarrista.Array.open(zarrista.store.FilesystemStore(path))


def _chunks(array, indices):
    """Each chunk's place and its values, without padding."""
    for index in indices:
        box = array.chunk_subset(list(index))
        box = tuple(slice(own.start, min(own.stop, end)) for own, end in zip(box, array.shape))
        values = array.retrieve_chunk(list(index)).to_numpy()
        yield box, values[tuple(slice(own.stop - own.start) for own in box)]


def _in_threads(function, array, before=0):
    """Each thread takes a run of the chunks, which begins some chunks early."""
    indices = list(product(*map(range, array.chunk_grid_shape)))
    ends = [len(indices) * number // THREADS for number in range(THREADS + 1)]
    runs = [indices[max(0, start - before) : stop] for start, stop in pairwise(ends)]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda run: function(_chunks(array, run)), runs))


@_compiled
def _count(values, counts):
    for i in range(values.size):
        counts[i & 3, values[i]] += 1


def histogram(path):
    def counted(chunks):
        counts = np.zeros((4, 65536), np.uint32)
        for _, values in chunks:
            _count(values.reshape(-1), counts)
        return counts.sum(axis=0, dtype=np.int64)

    counts = sum(_in_threads(counted, _opened(path)))
    return np.histogram(np.arange(65536), 255, (0, 65535), weights=counts)[0]


def projection(path):
    array = _opened(path)

    def greatest(chunks):
        out = np.zeros(array.shape[1:], np.uint16)
        for box, values in chunks:
            np.maximum(out[box[1:]], values.max(axis=0), out=out[box[1:]])
        return out

    return np.maximum.reduce(_in_threads(greatest, array))


@_compiled
def _add(maps, groups, totals, counts):
    for day in range(maps.shape[0]):
        values, total, count = maps[day], totals[groups[day]], counts[groups[day]]
        for i in range(values.size):
            is_number = values[i] == values[i]
            total[i] += values[i] if is_number else 0
            count[i] += is_number


def _means(array, groups):
    def added(chunks):
        shape = groups.max() + 1, array.shape[1] * array.shape[2]
        totals, counts = np.zeros(shape), np.zeros(shape, np.int32)
        for box, values in chunks:
            _add(values.reshape(len(values), -1), groups[box[0]], totals, counts)
        return totals, counts

    totals, counts = map(sum, zip(*_in_threads(added, array)))
    with np.errstate(invalid="ignore"):
        return (totals / counts).reshape(-1, *array.shape[1:])


def _months(array):
    return pd.date_range("2001", periods=array.shape[0]).month.to_numpy() - 1


def mean(path):
    array = _opened(path)
    return _means(array, np.zeros(array.shape[0], np.int32))[0]


def climatology(path):
    array = _opened(path)
    return _means(array, _months(array))


@_compiled
def _roll(maps, seen, ring, total, best):
    for day in range(maps.shape[0]):
        values, old = maps[day], ring[(seen + day) % WINDOW]
        for i in range(values.size):
            total[i] += np.float64(values[i]) - old[i]
            old[i] = values[i]
        if seen + day >= WINDOW - 1:
            for i in range(values.size):
                best[i] = max(best[i], total[i])


def hottest_month(path):
    """It subtracts the value that leaves the window, so unlike ours it drifts, and takes no NaN."""
    array = _opened(path)

    def rolled(chunks):
        size, seen = array.shape[1] * array.shape[2], 0
        ring, total, best = np.zeros((WINDOW, size), "f4"), np.zeros(size), np.full(size, -np.inf)
        for _, values in chunks:
            _roll(values.reshape(len(values), -1), seen, ring, total, best)
            seen += len(values)
        return best

    before = -(-WINDOW // array.chunk_shape([0, 0, 0])[0])
    greatest = np.maximum.reduce(_in_threads(rolled, array, before))
    return greatest.reshape(array.shape[1:]) / WINDOW


@_compiled
def _add_squares(maps, groups, means, squares):
    for day in range(maps.shape[0]):
        values, mean = maps[day], means[groups[day]]
        for i in range(values.size):
            squares[i] += (values[i] - mean[i]) ** 2


def anomaly_spread(path):
    """It knows that the anomalies' mean is zero."""
    array = _opened(path)
    months = _months(array)
    means = _means(array, months).astype("f4").reshape(months.max() + 1, -1)

    def added(chunks):
        squares = np.zeros(means.shape[1])
        for box, values in chunks:
            _add_squares(values.reshape(len(values), -1), months[box[0]], means, squares)
        return squares

    return np.sqrt(sum(_in_threads(added, array)) / array.shape[0]).reshape(array.shape[1:])


def load(path):
    array = _opened(path)
    return array.retrieve_array_subset(array.subset_all).to_numpy()
