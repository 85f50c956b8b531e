"""The contract of every node, and of the selections that a view makes from one."""

from itertools import product
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pytest
import zarr
from hypothesis import strategies as st

from dask_zarrops.config import current_settings
from dask_zarrops.execute.reading import Reader
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.rolling import RollingStatistic
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.metrics import metered
from dask_zarrops.plan.aggregations import Aggregation, Terms
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.boxes import slices_of
from dask_zarrops.plan.expressions import Operation
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.nodes.compressed import Compressed, PackedMask
from dask_zarrops.plan.nodes.map_blocks import Argument, MapBlocks
from dask_zarrops.plan.nodes.points import Points
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.nodes.rolling import Rolling
from dask_zarrops.plan.nodes.running import Filling, Running
from dask_zarrops.plan.positions import positions_of
from dask_zarrops.plan.sources import Computed, Node, Spans
from dask_zarrops.plan.views import ArrayView, applied, concatenated
from dask_zarrops.planner.costs.visits import block_traffic
from dask_zarrops.planner.operands import operand_keys
from dask_zarrops.planner.requests import Request
from dask_zarrops.planner.staging import at_points, reduced_in_task
from dask_zarrops.reducers.extremes import Extreme, Greatest
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.reducers.sums import Sum
from dask_zarrops.storage.grid import whole
from dask_zarrops.storage.opening import find_array
from tests.support.arrays import assert_same, noise, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

STORED = stored_arrays(["i2", "i8"], ["raw", "zstd", "sharded", "transposed"], wild=False)


class Mirror(NamedTuple):
    view: ArrayView
    values: np.ndarray


def indices(draw, length, count=None):
    size = {"min_size": count or 1, "max_size": count or 2 * length}
    return np.array(draw(st.lists(st.integers(0, length - 1), **size)))


def some_box(draw, within):
    starts = [draw(st.sampled_from(span)) for span in within]
    return tuple(
        range(at, draw(st.integers(at + 1, span.stop))) for at, span in zip(starts, within)
    )


def some_partition(draw, shape):
    return Partition(tuple(tuple(sorted({0, n, *draw(st.sets(st.integers(0, n)))})) for n in shape))


def selected(draw, view, values):
    index = []
    for axis, length in enumerate(view.shape):
        evenly = range(length)[:: draw(st.sampled_from([1, 1, -1, 2, -3]))]
        is_picked = draw(st.booleans())
        wanted = indices(draw, length) if is_picked else np.array(evenly)
        index.append(positions_of(wanted) if is_picked else evenly)
        values = values.take(wanted, axis)
    return Mirror(view.indexed(tuple(index)), values)


def transposed(draw, view, values):
    order = draw(st.permutations(range(values.ndim)))
    return Mirror(view.transposed(order), values.transpose(order))


def joined(draw, view, values):
    axis = draw(st.integers(0, values.ndim - 1))
    return Mirror(concatenated([view, view], axis), np.concatenate([values, values], axis))


def with_its_mirror_image(draw, view, values):
    flipped = view.indexed(tuple(span[::-1] for span in whole(view.shape)))
    difference = applied(Operation(np.subtract, "subtract"), view, flipped)
    return Mirror(difference, values - np.flip(values))


def reduced(draw, view, values):
    kept = sorted(draw(st.sets(st.integers(0, values.ndim - 1), min_size=1)))
    axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
    statistic, expected = Sum(np.dtype("i8"), skipna=False), values.sum(axes, "i8")
    if draw(st.booleans()):
        statistic, expected = Extreme(Greatest(view.dtype, False)), values.max(axes)
    node = Reduce(
        Terms((view,)), Grouping(tuple(kept)), statistic, some_partition(draw, expected.shape)
    )
    return Mirror(ArrayView.of(node), expected)


def coarsened(draw, view, values):
    factors = tuple(draw(st.integers(1, min(3, length))) for length in view.shape)
    shape = [length // factor for length, factor in zip(view.shape, factors)]
    windows = values[tuple(slice(n * factor) for n, factor in zip(shape, factors))]
    windows = windows.reshape([length for pair in zip(shape, factors) for length in pair])
    node = Reduce(
        Terms((view,)),
        Grouping.in_windows(factors),
        Extreme(Greatest(view.dtype, False)),
        some_partition(draw, shape),
    )
    return Mirror(ArrayView.of(node), windows.max(tuple(range(1, windows.ndim, 2))))


def pointed(draw, view, values):
    axes, count = (
        sorted(draw(st.sets(st.integers(0, values.ndim - 1), min_size=1))),
        draw(st.integers(1, 9)),
    )
    coordinates = {axis: indices(draw, view.shape[axis], count) for axis in axes}
    expected = np.moveaxis(values, axes, range(len(axes)))[tuple(coordinates.values())]
    return Mirror(at_points(view, coordinates, current_settings()), expected)


def mapped(draw, view, values):
    """Sums along one axis, plus that of the whole block, so that the result depends on the blocks."""
    axis, blocks = draw(st.integers(0, values.ndim - 1)), some_partition(draw, values.shape)
    follows = tuple(None if a == axis else a for a in range(values.ndim))
    result = Partition(tuple((0, 1) if a == axis else cuts for a, cuts in enumerate(blocks.cuts)))

    def function(_, arguments):
        return arguments[0].sum(axis, "i8", keepdims=True) + arguments[0].sum(dtype="i8")

    expected = np.empty(result.shape, "i8")
    for box in map(result.box, result.indices()):
        taken = tuple(slice(None) if a == axis else span for a, span in enumerate(slices_of(box)))
        expected[slices_of(box)] = function(None, [values[taken]])
    arguments = (Argument(view, BlockGrid.side_by_side(blocks.chunks), follows),)
    node = MapBlocks(function, arguments, result, result, expected.dtype, uuid4().hex, "function")
    return Mirror(ArrayView.of(node), expected)


def compressed(draw, view, values):
    masks = []
    for axis, length in enumerate(view.shape):
        keep = np.isin(np.arange(length), indices(draw, length))
        masks.append(PackedMask(np.packbits(keep), length) if draw(st.booleans()) else None)
        values = values.compress(keep, axis) if masks[-1] else values
    piece = tuple(draw(st.integers(1, length)) for length in view.shape)
    return Mirror(ArrayView.of(Compressed.in_pieces(view, masks, piece)), values)


def along_an_axis(draw, view):
    return view, draw(st.integers(0, len(view.shape) - 1)), some_partition(draw, view.shape)


def of_each_window(function, values, axis, length):
    """The first windows are shorter than the others."""
    lines = np.moveaxis(values, axis, 0)
    windows = (lines[max(0, stop - length) : stop] for stop in range(1, len(lines) + 1))
    return np.stack([function(window) for window in windows], axis)


def rolled(draw, view, values):
    view, axis, partition = along_an_axis(draw, view)
    length = draw(st.integers(1, view.shape[axis]))
    kind = draw(st.sampled_from(["sum", "max"]))
    node = Rolling(view, axis, partition, RollingStatistic(kind, length, np.dtype("i8")))
    expected = of_each_window(lambda w: getattr(w, kind)(0).astype("i8"), values, axis, length)
    return Mirror(ArrayView.of(node), expected)


def summed(draw, view, values):
    view, axis, partition = along_an_axis(draw, view)
    restarts = some_partition(draw, view.shape).cuts[axis][:-1]
    node = Running(view, axis, partition, False, False, np.dtype("i8"), restarts)
    return Mirror(ArrayView.of(node), values.cumsum(axis, "i8"))


def evens_missing(values):
    return np.where(values % 2, values % 100, np.nan)


def as_integers(values):
    return np.nan_to_num(values).astype("i8")


def latest(window):
    places = np.argmax(~np.isnan(window[::-1]), axis=0, keepdims=True)
    return np.take_along_axis(window[::-1], places, 0)[0]


def filled(draw, view, values):
    view, axis, partition = along_an_axis(draw, applied(Operation(evens_missing, "gaps"), view))
    node = Filling(view, axis, partition, draw(st.integers(1, view.shape[axis])))
    expected = of_each_window(latest, evens_missing(values), axis, node.limit + 1)
    integers = applied(Operation(as_integers, "integers"), ArrayView.of(node))
    return Mirror(integers, as_integers(expected))


NODES = {
    rolled: Rolling,
    summed: Running,
    filled: Filling,
    compressed: Compressed,
    reduced: Reduce,
    coarsened: Reduce,
    pointed: Points,
    mapped: MapBlocks,
}
STEPS = [selected, transposed, joined, with_its_mirror_image, *NODES]


def chain(draw, mirror, most):
    for step in draw(st.lists(st.sampled_from(STEPS), max_size=most)):
        if mirror.values.size < 2000:
            mirror = step(draw, *mirror)
    return mirror


def test_every_node_is_held_to_the_contract():
    assert {*Node.__subclasses__(), *Carried.__subclasses__()} == {Carried, *NODES.values()}


@pytest.mark.parametrize("kind", NODES)
def test_any_box_of_a_node_is_that_of_numpys_result(kind):
    @fuzzed(STORED, st.data(), examples=0.7)
    def check(stored, data):
        below = chain(data.draw, Mirror(ArrayView.of(find_array(stored[1]).stored()), stored[0]), 2)
        view, values = chain(data.draw, kind(data.draw, *below), 3)
        box = some_box(data.draw, whole(view.shape))
        with metered() as meter:
            reader = Reader(meter, Workload.of(1, current_settings()).best_backend)
            assert_same(reader.read(view, box), values[slices_of(box)])
            spans = [Spans.between(a, np.array([s.start, s.stop])) for a, s in enumerate(box)]
            foreseen = sum(own.decoded_bytes for own in block_traffic(view, spans).values())
            assert meter["decoded-bytes"] <= foreseen

    check()


@pytest.mark.parametrize("kind", NODES)
def test_a_node_needs_no_more_than_it_uses(kind):
    """Each face of the box that it asks for has a value that the result depends on."""

    @fuzzed(STORED, st.data(), examples=0.5)
    def check(stored, data):
        source = Mirror(ArrayView.of(find_array(stored[1]).stored()), stored[0])
        (node,) = kind(data.draw, *source).view.nodes
        index = data.draw(st.sampled_from(list(node.partition.indices())))
        box = some_box(data.draw, node.partition.box(index))
        (needed,) = node.needs(box)
        nothing = np.nan if kind is filled else 0
        for axis, end in product(range(len(needed)), (0, -1)):
            marked = np.full([len(span) for span in needed], nothing, node.inputs[0].dtype)
            np.moveaxis(marked, axis, 0)[end] = 1
            marked.flags.writeable = False
            assert (node.evaluate(box, [marked], Backend.GENERIC) > 0).any()

    check()


@fuzzed(st.data())
def test_a_task_is_handed_the_blocks_that_it_needs_of_an_operand(data):
    values = noise(data.draw(st.lists(st.integers(1, 8), min_size=1, max_size=3)), "i8")
    blocks = some_partition(data.draw, values.shape)
    source = Mirror(ArrayView.of(Computed("operand", blocks.chunks, values.dtype)), values)
    view, expected = selected(data.draw, *source)
    box = some_box(data.draw, whole(view.shape))
    handed = {key: values[slices_of(blocks.box(key[1:]))] for key in operand_keys([view], box)}
    with metered() as meter:
        assert_same(Reader(meter, blocks=handed).read(view, box), expected[slices_of(box)])
        for key in handed:
            with pytest.raises(KeyError):
                Reader(meter, blocks={k: v for k, v in handed.items() if k != key}).read(view, box)


def test_chunks_with_nothing_selected_are_not_read():
    values = noise((40, 40), "i2")
    array, store = watched(values, (4, 4))
    view, rows = ArrayView.of(find_array(array).stored()), np.array([39, 1, 21, 2, 1])
    picked = view.indexed((positions_of(rows), positions_of([38, 0])))
    diagonal = at_points(view, {0: rows, 1: rows}, current_settings())
    with metered() as meter:
        assert_same(Reader(meter).read(picked, whole(picked.shape)), values[rows][:, [38, 0]])
        assert store.gets == {f"c/{i}/{j}": 1 for i in (0, 5, 9) for j in (0, 9)}
        store.reset()
        assert_same(Reader(meter).read(diagonal, whole(diagonal.shape)), values[rows, rows])
        assert store.gets == {f"c/{i}/{i}": 1 for i in (0, 5, 9)}


@pytest.mark.parametrize(("kept", "is_in_task"), [((0, 1), True), ((0,), True), ((1, 2), False)])
def test_a_reduction_is_staged_if_its_axes_do_not_fit_a_task(kept, is_in_task):
    array = zarr.create_array({}, shape=(10**6, 2000, 2), chunks=(1000, 1000, 2), dtype="i1")
    aggregation = Aggregation(Terms((ArrayView.of(find_array(array).stored()),)), Grouping(kept))
    request = Request(aggregation, Sum(np.dtype("i8"), skipna=False), current_settings())
    assert (reduced_in_task(request, None) is not None) == is_in_task


def test_many_points_in_one_chunk_are_taken_no_more_than_a_chunks_worth_at_a_time():
    array = zarr.create_array({}, shape=(730, 30, 30), chunks=(730, 30, 30), dtype="f4")
    rows, columns = np.random.default_rng(0).integers(0, 30, (2, 60_000))
    view = ArrayView.of(find_array(array).stored())
    (node,) = at_points(view, {1: rows, 2: columns}, current_settings()).nodes
    assert node.partition.largest == (900, 730)
