"""Cleaning up on a cluster, which has no callback for the end of a computation."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import WorkerPlugin


class _WhenReleased(WorkerPlugin):
    def __init__(self, key: str, name: str, action: Callable[[], None]) -> None:
        self._key, self.name, self._action = key, name, action

    def setup(self, worker: Any) -> None:
        self._worker = worker

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if key == self._key and finish == "released":
            self._worker.loop.add_callback(self._worker.plugin_remove, self.name)

    async def teardown(self, worker: Any) -> None:
        """Run the action, unless another worker still has the result, as when this one retires."""
        holders = []
        with suppress(OSError):
            holders = (await worker.scheduler.who_has(keys=[self._key]))[self._key]
        if set(holders) <= {worker.address}:
            await asyncio.to_thread(self._action)


def when_released(worker: Any, key: str, name: str, action: Callable[[], None]) -> None:
    """Run the action once this worker gives up a task's result and no other worker has it."""

    async def add() -> None:
        if name not in worker.plugins:
            await worker.plugin_add(_WhenReleased(key, name, action), name)

    worker.loop.add_callback(add)
