"""What an interrupted write has done already, from a listing of what it left."""

import re
from collections.abc import Sequence

from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.record import Phase
from dask_zarrops.write.plan import WritePlan


class WriteProgress:
    """The regions and staged blocks that an interrupted write has done.

    A listing may omit objects; that only makes some work be done again.
    """

    def __init__(self, destination: Destination | None = None) -> None:
        record = destination.resumed_record() if destination else None
        self.is_resumed = record is not None
        self.keys: set[str] = set()
        self._marked: dict[str, set[int]] = {}
        if destination is None or record is None:
            return
        area = destination.workspace.area
        self.keys = set(destination.workspace.location.keys())
        if record.phase is Phase.STAGING:  # Any objects are still the old array's.
            self.keys = {key for key in self.keys if key.startswith(f"{area}/")}
        pattern = re.compile(rf"{re.escape(area)}/done/(.*)units-(\d+)-(\d+)")
        for mark in filter(None, map(pattern.fullmatch, self.keys)):
            self._marked.setdefault(mark[1], set()).update(range(int(mark[2]), int(mark[3]) + 1))

    def missing(self, plan: WritePlan, numbers: range) -> Sequence[int]:
        """Return those of these write regions that are not known to be done."""
        if not self.is_resumed or plan.compares:
            return numbers
        marked = self._marked.get(plan.prefix, set())
        return [
            number
            for number, region in zip(numbers, plan.sink.regions(numbers))
            if number not in marked
            and (plan.existing or not self.keys.issuperset(plan.keys_in(region)))
        ]
