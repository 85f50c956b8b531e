"""Stores that count and that fail."""

import os
import re
from collections import Counter

from zarr.storage import LocalStore, MemoryStore, WrapperStore

from tests.support.arrays import saved


def is_chunk(key):
    return ".zarrops" not in key and bool(re.search(r"(^|/)(c|\d+)([./]\d+)*$", key))


class Watched(WrapperStore):
    """Counts requests for chunks. ``fail`` may raise when given an operation and a key."""

    def __init__(self, store=None):
        super().__init__(MemoryStore() if store is None else store)
        self.gets, self.sets, self.deletes, self.ranges = Counter(), Counter(), Counter(), []
        self.fail = lambda operation, key: None

    def _with_store(self, store):
        other = Watched(store)
        other.__dict__ |= {name: value for name, value in self.__dict__.items() if name != "_store"}
        return other

    def __reduce__(self):
        return Watched, (self._store,)

    def reset(self):
        for record in (self.gets, self.sets, self.deletes, self.ranges):
            record.clear()

    def _note(self, operation, key, counter):
        self.fail(operation, key)
        if is_chunk(key):
            counter[key] += 1

    async def get(self, key, prototype, byte_range=None):
        self._note("get", key, self.gets)
        self.ranges += [byte_range] * is_chunk(key)
        return await self._store.get(key, prototype, byte_range)

    async def set(self, key, value):
        self._note("set", key, self.sets)
        await self._store.set(key, value)

    async def delete(self, key):
        self._note("delete", key, self.deletes)
        await self._store.delete(key)

    @property
    def passes(self):
        """How often the most-read chunk was read."""
        return max(self.gets.values(), default=0)


def watched(data, chunks, *args, folder=None, **options):
    store = Watched(folder and LocalStore(folder))
    array = saved(store, data, chunks, *args, **options)
    store.reset()
    return array, store


def files_in(folder):
    return sorted(
        os.path.relpath(os.path.join(top, name), folder)
        for top, _, names in os.walk(folder)
        for name in names
    )


def assert_plain_zarr(folder):
    documents = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")
    assert [
        name for name in files_in(folder) if not is_chunk(name) and not name.endswith(documents)
    ] == []
    assert list(folder.parent.rglob("*zarrops*")) == []
