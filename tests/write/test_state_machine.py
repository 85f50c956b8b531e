"""Writes, overwrites, region writes, copies, interruptions and resumes in any order, against NumPy."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from zarr.storage import MemoryStore

import dask_zarrops as zo
from dask_zarrops.storage.backends import local, store
from tests.support.arrays import assert_same, layout_arguments, noise, regions
from tests.support.fuzzing import PLANS, planned
from tests.support.stores import assert_plain_zarr, is_chunk

NAMES = st.sampled_from("ab")
SHAPES = st.tuples(st.integers(1, 7), st.integers(1, 7))
CHUNKS = st.tuples(st.integers(2, 4), st.integers(2, 4))
LAYOUTS = st.sampled_from(["zstd", "sharded", "v2 blosc", "v2 nested"])
STOPS = st.none() | st.integers(0, 12) | st.integers(0, 40)


class Killed(Exception):
    pass


@contextmanager
def killed_after(changes):
    """As if the process died there: no later change to any store succeeds, tidying included."""
    made = []

    def counted(method):
        def change(*arguments):
            made.append(1)
            if changes is not None and len(made) > changes:
                raise Killed
            return method(*arguments)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for owner, names in [
            (local._Files, ["put", "delete"]),
            (store._Uploads, ["put", "delete"]),
            (local.LocalBackend, ["remove", "exchange"]),
        ]:
            for name in names:
                patch.setattr(owner, name, counted(getattr(owner, name)))
        yield


class Writes(RuleBasedStateMachine):
    is_folder = True

    @initialize(plan=PLANS)
    def start(self, plan):
        self.plan, self.model = plan, {}
        self.folder = Path(tempfile.mkdtemp())
        self.objects = {name: {} for name in "ab"}

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def place(self, name):
        if self.is_folder:
            return self.folder / name
        self.stores = getattr(self, "stores", {n: MemoryStore(o) for n, o in self.objects.items()})
        return self.stores[name]

    def read(self, name):
        try:
            return zarr.open_array(self.place(name), mode="r")[...]
        except FileNotFoundError:
            return None

    def attempt(self, name, expected, call, stops, in_place=False):
        """Kill the call at each stop in turn, and resume it."""
        old = self.model.get(name)
        with planned(self.plan), dask.config.set(scheduler="sync"):
            for turn, stop in enumerate([*stops, None]):
                try:
                    with killed_after(stop):
                        call(resume=turn > 0)
                    break
                except Killed:
                    self.check_interrupted(self.read(name), old, expected, in_place)
        self.model[name] = expected

    def check_interrupted(self, stored, old, new, in_place):
        if in_place:
            assert ((stored == old) | (stored == new)).all()
        elif stored is None:
            assert old is None or not self.is_folder
        else:
            assert np.array_equal(stored, new) or np.array_equal(stored, old)

    @rule(name=NAMES, shape=SHAPES, chunks=CHUNKS, layout=LAYOUTS, data=st.data())
    def write(self, name, shape, chunks, layout, data):
        values = noise(shape, "i4", data.draw(st.integers(0, 99)))
        values[data.draw(regions(shape, steps=(1,)))] = 0
        x, options = da.from_array(values, data.draw(CHUNKS)), layout_arguments(layout, chunks)
        source, expected, sizes = data.draw(
            st.sampled_from(
                [
                    (values, values, "compute"),
                    (x, values, "compute"),
                    (x[x[:, 0] >= values[0, 0]], values[values[:, 0] >= values[0, 0]], "stage"),
                ]
            )
        )

        def call(resume):
            options["overwrite"] = name in self.model
            zo.to_zarr(source, self.place(name), resume=resume, sizes=sizes, **options)

        self.attempt(name, expected, call, data.draw(st.lists(STOPS, max_size=2)))

    @precondition(lambda self: self.model)
    @rule(data=st.data(), reads_target=st.booleans(), stops=st.lists(STOPS, max_size=2))
    def write_a_region(self, data, reads_target, stops):
        name = data.draw(st.sampled_from(sorted(self.model)))
        expected = self.model[name].copy()
        region = data.draw(regions(expected.shape, steps=(1, 1, 2)))
        array = zarr.open_array(self.place(name))
        if reads_target:
            source, expected[region] = (
                (da.from_zarr(array) + 1)[region][::-1],
                expected[region][::-1] + 1,
            )
        else:
            source = expected[region] = noise(expected[region].shape, "i4") * data.draw(
                st.booleans()
            )

        def call(resume):
            zo.to_zarr(source, array, region=region, resume=resume)

        self.attempt(name, expected, call, stops, in_place=True)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), stops=st.lists(STOPS, max_size=2))
    def overwrite_its_own_source(self, data, stops):
        name = data.draw(st.sampled_from(sorted(self.model)))
        array = zarr.open_array(self.place(name))
        source = da.from_zarr(array)[::-1] + 100

        def call(resume):
            zo.to_zarr(source, self.place(name), overwrite=True, resume=resume)

        if self.is_folder:
            self.attempt(name, self.model[name][::-1] + 100, call, stops)
        else:
            with pytest.raises(zo.TargetError, match="is a source"):
                call(False)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), chunks=st.none() | CHUNKS, verify=st.booleans())
    def copy(self, data, chunks, verify):
        source = data.draw(st.sampled_from(sorted(self.model)))
        name = source if self.is_folder and data.draw(st.booleans()) else "ab".replace(source, "")
        options = {"overwrite": name in self.model, "verify": verify, "chunks": chunks}

        def call(resume):
            try:
                zo.copy(self.place(source), self.place(name), resume=resume, **options)
            except zo.TargetError as error:  # Its source is now its result, with other chunks.
                assert (source, resume) == (name, True)
                assert "was complete" in str(error)
                zo.copy(self.place(source), self.place(name), **options)

        self.attempt(name, self.model[source], call, data.draw(st.lists(STOPS, max_size=2)))

    @precondition(lambda self: self.model)
    @rule(data=st.data(), stop=st.integers(0, 25))
    def give_up_and_write_something_else(self, data, stop):
        name = data.draw(st.sampled_from(sorted(self.model)))
        with dask.config.set(scheduler="sync"), killed_after(stop), pytest.raises(Killed):
            zo.to_zarr(da.ones((8, 8), chunks=2) * 5, self.place(name), overwrite=True)
            raise Killed
        self.model[name] = np.eye(3, dtype="i4")
        zo.to_zarr(self.model[name], self.place(name), chunks=(1, 1), overwrite=True)

    @invariant()
    def every_array_is_the_models_and_nothing_else_is_there(self):
        for name, values in self.model.items():
            assert_same(self.read(name), values)
            if self.is_folder:
                assert_plain_zarr(self.folder / name)
            else:
                others = {key for key in self.objects[name] if not is_chunk(key)}
                assert others in ({"zarr.json"}, {".zarray", ".zattrs"})


class WritesToAStore(Writes):
    is_folder = False


QUICK = settings(
    max_examples=settings().max_examples // 3, stateful_step_count=10, phases=[Phase.generate]
)
TestOnAFolder, TestOnAStore = Writes.TestCase, WritesToAStore.TestCase
TestOnAFolder.settings = TestOnAStore.settings = QUICK
