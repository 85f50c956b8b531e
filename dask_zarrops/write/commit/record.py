"""The progress record: which write an area belongs to, and how far it has come."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum

VERSION = 1


class Phase(StrEnum):
    STAGING = "staging"
    """The old data is as it was."""
    WRITING = "writing"
    """Every read that might be of the old data is over, and it is being replaced."""
    COMMITTED = "committed"
    """The new data is whole. Only tidying is left."""


@dataclass(frozen=True)
class Record:
    fingerprint: str | None
    """A hash of the source and the layout. With none, what is in the area cannot be built on."""
    attempt: str = ""
    phase: Phase = Phase.STAGING
    reads_target: bool = False
    """Whether it changes in place what it may be reading. A folder that is swapped in does not."""
    replaces: str | None = None
    """For a write that reads its target: what was there when it was called."""
    version: object = VERSION
    started: int | None = None
    """When the first attempt began, in nanoseconds since 1970."""
    outline: str | None = None
    """For a write that reads its target: a hash that, unlike the fingerprint, leaves out Dask's tokens."""
    region: list[list[int]] | None = None
    """For a write into an existing array: its start, stop and step along each axis."""

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        """Read a stored record. A damaged one has no version."""
        try:
            fields = json.loads(data)
            return cls(
                fields.get("fingerprint", ""),
                fields.get("attempt", ""),
                Phase(fields.get("phase", Phase.WRITING)),
                bool(fields.get("reads_target")),
                fields.get("replaces"),
                fields.get("version"),
                fields["started"] if type(fields.get("started")) is int else None,
                fields.get("outline"),
                fields.get("region"),
            )
        except (ValueError, AttributeError, RecursionError):
            return cls("", version=None, phase=Phase.WRITING)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def is_half_applied(self) -> bool:
        """Whether the staged blocks are all that is left of data that the write has read."""
        return self.reads_target and self.phase is Phase.WRITING and self.fingerprint is not None
