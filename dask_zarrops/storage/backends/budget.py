"""The requests and the bytes that one process may have in flight, shared by all its tasks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dask_zarrops.config import limits_in_flight

_lock = threading.Lock()
_shares: list["Share"] = []


class Share:
    """One stream's part of the budget. It may always have one request, so none waits for another."""

    def __init__(self) -> None:
        self._most_requests, self._most_bytes = limits_in_flight()
        self._requests = self._bytes = 0

    def take(self, size: int) -> bool:
        """Count one more request of this size, if there is room for it."""
        with _lock:
            is_fair = (self._requests + 1) * len(_shares) <= self._most_requests and (
                (self._bytes + size) * len(_shares) <= self._most_bytes
            )
            # A stream that began alone may still have more than its part.
            has_room = is_fair and (
                sum(share._requests for share in _shares) < self._most_requests
                and sum(share._bytes for share in _shares) + size <= self._most_bytes
            )
            if self._requests and not has_room:
                return False
            self._requests += 1
            self._bytes += size
            return True

    def give_back(self, size: int) -> None:
        with _lock:
            self._requests -= 1
            self._bytes -= size


@contextmanager
def share_of_budget() -> Iterator[Share]:
    share = Share()
    with _lock:
        _shares.append(share)
    try:
        yield share
    finally:
        _shares.remove(share)  # Not under the lock: the collector may end a stream at any time.
