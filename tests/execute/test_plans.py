import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.diagnostics import Callback
from dask.utils import key_split
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.config import current_settings
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.metrics import metered
from dask_zarrops.plan.grids import RegularGrid
from dask_zarrops.plan.views import ArrayView, concatenated, index_for
from dask_zarrops.planner.windows import Windows, reads_for
from dask_zarrops.storage.opening import find_array
from tests.support.arrays import assert_same, chunk_shapes, noise, regions, saved, stored_arrays
from tests.support.fuzzing import fuzzed


@pytest.mark.parametrize("shape", [(2304, 8192, 8192), (50_000, 100_000, 100_000)])
def test_a_huge_array_has_a_small_plan(tmp_path, shape):
    zarr.create_array(tmp_path, shape=shape, chunks=(64, 128, 128), dtype="u2")
    graph = dict(zo.histogram(tmp_path, 255, (0, 65535))[0].dask)
    assert 1000 < len(graph) < 5000
    assert max(len(pickle.dumps(task)) for task in list(graph.values())[::97]) < 10_000


@pytest.mark.parametrize("width", [2, 5])
def test_the_tree_has_the_width_that_is_set(width):
    array = zarr.create_array({}, shape=(30, 2**20), chunks=(1, 2**20), dtype="u1")
    settings = {"zarrops.split-every": width, "zarrops.batch-size": "1 MiB"}
    with dask.config.set(settings, num_workers=16):
        graph = dict(zo.histogram(array, 2, (0, 1))[0].dask)
    merges = [task for key, task in graph.items() if key_split(key) == "zarr-merge"]
    assert max(sum(isinstance(key, tuple) for key in task.dependencies) for task in merges) == width
    assert sum(key_split(key) == "zarr-histogram" for key in graph) == 30


@pytest.mark.parametrize(("threads", "rows", "tasks"), [(2, 12, 4), (3, 12, 6), (2, 40, 6)])
def test_each_thread_gets_as_many_tasks_and_at_least_two(threads, rows, tasks):
    array = zarr.create_array({}, shape=(rows, 2**20), chunks=(1, 2**20), dtype="u1")
    with dask.config.set({"zarrops.batch-size": "1 MiB"}, num_workers=threads):
        graph = dict(zo.histogram(array, 2, (0, 1))[0].dask)
    assert sum(key_split(key) == "zarr-histogram" for key in graph) == tasks


def test_names_are_deterministic_and_tell_results_apart(tmp_path):
    saved(tmp_path, noise(9, "f4"), (3,))
    variants = [
        {},
        {"bins": 9},
        {"ignore": 0},
        {"region": np.s_[1:]},
        {"density": True},
        {"range": (0, 1)},
        {"range": (np.float64(0), 1)},
    ]
    names = [[zo.histogram(tmp_path, **options)[0].name for options in variants] for _ in range(2)]
    assert names[0] == names[1]
    assert len(set(names[0])) == len(variants)


def test_progress_advances_in_even_steps_with_readable_names(small_batches):
    done = []
    with (
        dask.config.set(num_workers=16),
        Callback(posttask=lambda key, *_: done.append(key_split(key))),
    ):
        zo.histogram(saved({}, noise((40, 2**16), "u2"), (1, 2**16)), 9, (0, 9))[0].compute()
    assert done.count("zarr-histogram") == 20
    assert all(name.startswith(("zarr-", "finalize")) for name in done)


@pytest.mark.parametrize("statistic", [zo.summarize, zo.median])
def test_memory_does_not_grow_with_the_array(tmp_path, statistic):
    def peak(rows):
        array = saved(
            tmp_path / str(rows),
            np.broadcast_to(noise(2**17, "f4"), (rows, 2**17)),
            (1, 2**17),
            "raw",
        )
        lazy = statistic(array)
        tracemalloc.start()
        lazy.compute(scheduler="sync")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    with dask.config.set({"zarrops.min-compile-size": 0}):
        peak(1)
        assert peak(160) < 1.5 * peak(16) + 2**22


@fuzzed(stored_arrays(dtypes=["i2"], layouts=["raw", "sharded", "transposed"]), st.data())
def test_a_view_reads_as_numpy_indexes(stored, data):
    values, array = stored
    view = ArrayView.of(find_array(array).stored())
    for _ in range(3):
        if values.ndim and data.draw(st.booleans()):
            axis = data.draw(st.integers(0, values.ndim - 1))
            values, view = (
                np.concatenate([values, values], axis),
                concatenated([view, view], axis),
            )
        order, region = (
            tuple(data.draw(st.permutations(range(values.ndim)))),
            data.draw(regions(values.shape, integers=True)),
        )
        values, view = np.asarray(values[region]), view.indexed(index_for(region, view.shape))
        order = tuple(axis for axis in order if axis < values.ndim)
        values, view = values.transpose(order), view.transposed(order)
    with metered() as meter:
        assert_same(ViewReader(view).read(index_for((), view.shape), meter), values)


def test_kept_axes_of_a_stack(tmp_path):
    planes = [noise((6, 7), "u2", seed) for seed in range(3)]
    x = da.stack(
        [da.from_zarr(saved(tmp_path / str(i), plane, (4, 4))) for i, plane in enumerate(planes)]
    )
    lazy = zo.median(x[::-1, 1:].T, axis=0)
    assert zo.explain(lazy).results[0].fused
    assert_same(lazy.compute(), np.median(np.stack(planes)[::-1, 1:].T, axis=0))


def test_a_block_that_does_not_fit_the_declared_dtype_is_an_error():
    x = da.arange(4, chunks=2).map_blocks(lambda block: block / 2, dtype=int)
    with pytest.raises(TypeError, match="declares dtype int64"):
        zo.median(x).compute()


@pytest.mark.parametrize(
    ("name", "value"),
    [("split-every", 1), ("batch-size", "lots"), ("device", "tpu"), ("max-bins", None)],
)
def test_bad_settings_are_named(name, value):
    with (
        dask.config.set({f"zarrops.{name}": value}),
        pytest.raises(ValueError, match=f"zarrops.{name}"),
    ):
        zo.median([1])


def test_uint64_labels_index_a_table_on_every_numpy():
    table = zo.regionprops(np.array([[0, 7, 7], [2, 0, 7]], "u8")).compute()
    assert table["area"].tolist() == [1, 3]


@fuzzed(
    st.integers(0, 40), st.integers(1, 30), st.integers(1, 9), st.booleans(), st.integers(1, 12)
)
def test_a_regular_grids_edges_are_its_cuts(start, count, step, is_falling, length):
    positions = range(start, start + count * step, step)[:: -1 if is_falling else 1]
    along, chunks = RegularGrid(positions, length), np.array(positions) // length
    expected = [0, *(1 + np.flatnonzero(np.diff(chunks))), count]
    assert along.edges.tolist() == [along.cut(nth) for nth in range(along.size + 1)] == expected


@fuzzed(
    chunk_shapes(3), st.lists(st.integers(0, 4), min_size=3, max_size=3), st.permutations(range(3))
)
def test_the_bounds_of_windows_are_those_that_are_yielded(chunks, corner, order):
    array = find_array(zarr.create_array({}, shape=(9, 7, 11), chunks=chunks, dtype="u1"))
    view = ArrayView.of(array.stored()).transposed(order)
    windows = Windows(reads_for(view.inputs), view.shape, current_settings())
    box = tuple(range(start, length - 1) for start, length in zip(corner, view.shape))
    yielded = [[[span.start, span.stop] for span in window] for window in windows.within(box)]
    assert windows.bounds_within(box).tolist() == yielded
