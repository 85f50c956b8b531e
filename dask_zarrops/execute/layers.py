"""Collecting tasks into layers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from dask_zarrops.plan.nodes.map_blocks import UndeclaredBlockError

Key: TypeAlias = str | tuple[object, ...]
Tasks: TypeAlias = dict[Key, object]
Compute: TypeAlias = Callable[[str, HighLevelGraph], Any]
"""Runs a graph now, and returns the value of one of its keys."""


class NamedTask(Task):
    """A task that Dask does not fuse, so that it keeps its name in the dashboard."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class Skipped:
    """The result of a task that has nothing to do, and so of every task that depends on it.

    That is so in a pass that is not needed, in a write that turns out to be complete, and after a
    block that is not as its array declared.
    """


def unless_skipped(function: Callable[..., object], *arguments: object) -> object:
    if any(argument is Skipped for argument in arguments):
        return Skipped
    try:
        return function(*arguments)
    except UndeclaredBlockError:
        return Skipped


class LayerBuilder:
    def __init__(self, token: str, *, takes_blocks: bool, may_skip: bool) -> None:
        """With ``takes_blocks``, the tasks that read are handed Dask's blocks, and may fuse with those."""
        self.token, self._takes_blocks, self._may_skip = token, takes_blocks, may_skip
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}
        self.tasks: Tasks = {}
        """Those that are in no layer yet."""

    def name(self, word: str, depth: int = 0) -> str:
        name = f"zarr-{word}-{self.token}"
        return f"{name}-pass-{depth}" if depth else name

    def guarded(self, function: Callable[..., object]) -> Callable[..., object]:
        return partial(unless_skipped, function) if self._may_skip else function

    def add(self, key: Key, function: Callable[..., object], *arguments: object) -> TaskRef:
        self.tasks[key] = Task(key, self.guarded(function), *arguments)
        return TaskRef(key)

    def add_reader(self, key: Key, function: Callable[..., object], *arguments: object) -> TaskRef:
        if self._takes_blocks:
            return self.add(key, function, *arguments)
        self.tasks[key] = NamedTask(key, self.guarded(function), *arguments, _data_producer=True)
        return TaskRef(key)

    def end_layer(self, name: str, after: set[str]) -> str:
        """Make a layer of the tasks so far. It depends on all earlier ones, since it may use any."""
        earlier = {other for other in self.layers if self.token in other}
        self.layers[name], self.tasks = MaterializedLayer(self.tasks), {}
        self.dependencies[name] = after | earlier
        return name
