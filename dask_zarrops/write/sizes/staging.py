"""Pieces parked in the target's work area until their places are known.

``staged/N`` holds piece N's values as raw C-order bytes (strings in Zarr's variable-length
encoding). ``staged/N.json``, written after it, holds its extent and says that it is complete.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product, takewhile
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import numcodecs
import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.errors import WriteError
from dask_zarrops.kernels.blocks import DType, HostArray, Shape, to_host
from dask_zarrops.kernels.fill import is_fill
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.storage.backends.location import Bytes, Request
from dask_zarrops.storage.grid import Region
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.sizes.masking import MaskedView
from dask_zarrops.write.sizes.tiling import PieceExtent, Portion, Tiling, assembled

_STRING_CODECS = {"T": numcodecs.VLenUTF8(), "O": numcodecs.VLenBytes()}


class Staged(NamedTuple):
    """The note that says that a piece is staged."""

    extent: PieceExtent
    shape: tuple[int, ...]
    blank: bool
    """All fill, so that no values were stored."""


def _values_key(workspace: Workspace, piece: int) -> str:
    return f"{workspace.area}/staged/{piece}"


def note_key(workspace: Workspace, piece: int) -> str:
    return f"{_values_key(workspace, piece)}.json"


def staged_before(workspace: Workspace, piece: int) -> Staged | None:
    note = workspace.home.get(note_key(workspace, piece))
    if note is None:
        return None
    extent, shape, blank = json.loads(note)
    return Staged(tuple(extent), tuple(shape), blank)


def staged_chunks(workspace: Workspace, shape: Shape) -> Chunks | None:
    """Return the chunks of the array that was staged, or None if its pieces make no grid of this shape."""
    notes = (staged_before(workspace, piece) for piece in count())
    extents = [note.extent for note in takewhile(bool, notes) if note]
    if any(len(extent) != len(shape) for extent in extents):
        return None
    return _grid_of(extents, shape)


def _grid_of(extents: Sequence[PieceExtent], shape: Shape) -> Chunks | None:
    """Return the chunks that give these extents, trying each count of blocks as some may be empty."""
    if not shape:
        return () if len(extents) == 1 else None
    for stride in (n for n in range(1, len(extents) + 1) if len(extents) % n == 0):
        sizes = tuple(extent[0] for extent in extents[::stride])
        if sum(sizes) == shape[0]:
            rest = _grid_of([extent[1:] for extent in extents[:stride]], shape[1:])
            if rest is not None and list(product(sizes, *rest)) == list(extents):
                return sizes, *rest
    return None


def stage_block(
    workspace: Workspace, conversion: Conversion, piece: int, expected: Any, *block: Any
) -> list[Staged]:
    """Stage one block, unless it is staged already: a task that is run again may draw other values.

    No block is given, so that none is computed, for a piece that a resumed write has found staged.
    """
    before = staged_before(workspace, piece)
    return [before or _stage(workspace, conversion, piece, expected, *block)]


def stage_runs(
    workspace: Workspace, conversion: Conversion, masked: MaskedView, extents: dict[int, Any]
) -> list[Staged]:
    with reusing_memory():
        return [
            staged_before(workspace, piece)
            or _stage(workspace, conversion, piece, expected, masked.runs(piece))
            for piece, expected in extents.items()
        ]


def _stage(
    workspace: Workspace, conversion: Conversion, piece: int, expected: Any, *block: Any
) -> Staged:
    record = workspace.check_ours()
    if not block or (record and record.is_half_applied):
        raise _lost(workspace, piece)
    values, extent = conversion(block[0], expected)
    staged = Staged(extent, tuple(values.shape), is_fill(values, conversion.fill))
    with reusing_memory(), metered() as meter:
        started = perf_counter()
        if not staged.blank:
            with workspace.task(in_area=True) as uploads:
                uploads.put(_values_key(workspace, piece), _encoded(to_host(values)))
        with workspace.task(in_area=True) as uploads:
            uploads.put(note_key(workspace, piece), json.dumps(staged).encode())
        meter["put"] += perf_counter() - started
    return staged


def _encoded(values: HostArray) -> Any:
    if codec := _STRING_CODECS.get(values.dtype.kind):
        return codec.encode(values.astype(object).ravel())
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _lost(workspace: Workspace, piece: int) -> WriteError:
    return WriteError(f"staged block {piece} in {workspace.location.label} is missing or cut short")


@dataclass(frozen=True, eq=False)
class StagedReader:
    """Reads boxes of the result from the staged pieces."""

    workspace: Workspace
    tiling: Tiling
    pieces: Sequence[Staged]
    dtype: DType
    fill: Any

    def read(self, box: Region, meter: Meter) -> HostArray:
        started = perf_counter()
        block = assembled(box, self.dtype, list(self.tiling.portions(box)), self._values_of)
        meter["fetch"] += perf_counter() - started
        return block

    def _values_of(self, portions: Sequence[Portion]) -> Iterator[HostArray]:
        requests = ((self._request(portion), portion) for portion in portions)
        return (self._decoded(*answer) for answer in self.workspace.home.fetch(requests))

    def _request(self, portion: Portion) -> Request | None:
        """Return the request for a portion: only its rows where they have a fixed size, None if blank."""
        piece = self.pieces[portion.piece]
        key = _values_key(self.workspace, portion.piece)
        if piece.blank:
            return None
        if self.dtype.kind in _STRING_CODECS or not piece.shape:
            return Request(key)
        rows, row_bytes = portion.source[0], prod(piece.shape[1:]) * self.dtype.itemsize
        start, stop = rows.start * row_bytes, rows.stop * row_bytes
        return Request(key, stop - start, start, stop)

    def _decoded(self, data: Bytes | None, portion: Portion) -> HostArray:
        piece, request = self.pieces[portion.piece], self._request(portion)
        if request is None:
            shape = [span.stop - span.start for span in portion.source]
            return np.broadcast_to(np.array(self.fill, self.dtype), shape)
        if data is None or (request.expected_bytes and len(data) != request.expected_bytes):
            raise _lost(self.workspace, portion.piece)
        if codec := _STRING_CODECS.get(self.dtype.kind):
            values = codec.decode(bytes(data)).reshape(piece.shape)
            return values[(*portion.source, ...)].astype(self.dtype)
        values = np.frombuffer(data, self.dtype).reshape(
            (-1, *piece.shape[1:]) if piece.shape else ()
        )
        return values[(slice(None), *portion.source[1:])] if piece.shape else values
