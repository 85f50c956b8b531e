"""What an interrupted write has done already, from a listing of what it left."""

import re
from collections.abc import Sequence

from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.plan import WritePlan


class Progress:
    """A listing may omit objects; that only makes some work be done again."""

    def __init__(self, workspace: Workspace | None = None) -> None:
        self.is_resumed = workspace is not None
        self.keys = set() if workspace is None else set(workspace.location.keys())
        self._marked: dict[str, set[int]] = {}
        for key in self.keys:
            if workspace and (
                mark := re.fullmatch(
                    rf"{re.escape(workspace.area)}/done/(.*)units-(\d+)-(\d+)", key
                )
            ):
                self._marked.setdefault(mark[1], set()).update(
                    range(int(mark[2]), int(mark[3]) + 1)
                )

    def missing(self, job: WritePlan, numbers: range) -> Sequence[int]:
        if not self.is_resumed:
            return numbers
        marked = self._marked.get(job.prefix, set())
        return [
            number
            for number, unit in zip(numbers, job.units(numbers))
            if number not in marked
            and (job.existing or not self.keys.issuperset(job.keys_in(unit)))
        ]
