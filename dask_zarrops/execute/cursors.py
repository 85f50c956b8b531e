"""The states that a task carries from one window to the next."""

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.plan.nodes.carried import Carried, Cursor
from dask_zarrops.storage.grid import Region


class Cursors:
    """The cursors of one task, handed out as its reads are listed, which is their order of use."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._before: dict[object, tuple[Cursor, int]] = {}
        self._current: dict[object, tuple[Cursor, int]] = {}
        """Each with the position that it will have reached."""

    def claim(self, lane: object, node: Carried, box: Region) -> tuple[Cursor, int]:
        """Return the cursor for a box, and the position from which it has to be advanced.

        The ``lane`` tells apart the uses of one node, which may be at different positions.
        """
        span, key = box[node.axis], (lane, node.token, box[: node.axis], box[node.axis + 1 :])
        earliest = max(0, span.start - node.lead)
        cursor, reached = self._current.get(key) or self._before.get(key) or (None, -1)
        if cursor is None or not earliest <= reached <= span.start:
            cursor, reached = Cursor(node, self._backend), earliest
        self._current[key] = cursor, span.stop
        return cursor, reached

    def end_window(self) -> None:
        """Drop those that this window has not used."""
        self._before, self._current = self._current, {}
