"""Collecting the tasks of a scan into layers."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from dask_zarrops.plan.nodes.map_blocks import UndeclaredBlockError

Key: TypeAlias = str | tuple[object, ...]
Tasks: TypeAlias = dict[Key, object]


class NamedTask(Task):
    """A task that Dask does not fuse, so that it keeps its name in the dashboard."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class Undeclared:
    """The result of each task that depends on a block which was not as its array declared."""


def unless_undeclared(function: Callable[..., object], *arguments: object) -> object:
    if any(argument is Undeclared for argument in arguments):
        return Undeclared
    try:
        return function(*arguments)
    except UndeclaredBlockError:
        return Undeclared


class LayerBuilder:
    def __init__(self, token: str, takes_blocks: bool, calls_functions: bool) -> None:
        self.token, self._takes_blocks, self._calls_functions = token, takes_blocks, calls_functions
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}
        self.tasks: Tasks = {}
        """Those that are in no layer yet."""

    def name(self, word: str, depth: int = 0) -> str:
        return f"zarr-{word}-{self.token}" + f"-pass-{depth}" * bool(depth)

    def guarded(self, function: Callable[..., object]) -> Callable[..., object]:
        return partial(unless_undeclared, function) if self._calls_functions else function

    def add(self, key: Key, function: Callable[..., object], *arguments: object) -> TaskRef:
        self.tasks[key] = Task(key, self.guarded(function), *arguments)
        return TaskRef(key)

    def add_reader(self, key: Key, function: Callable[..., object], *arguments: object) -> TaskRef:
        if self._takes_blocks:
            return self.add(key, function, *arguments)
        self.tasks[key] = NamedTask(key, self.guarded(function), *arguments, _data_producer=True)
        return TaskRef(key)

    def end_layer(self, name: str, after: set[str]) -> str:
        """Each layer lists all the earlier ones, since its tasks may use any of them."""
        earlier = {other for other in self.layers if self.token in other}
        self.layers[name], self.tasks = MaterializedLayer(self.tasks), {}
        self.dependencies[name] = after | earlier
        return name
