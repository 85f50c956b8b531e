"""What ``explain`` returns, and how that is shown."""

import html
from dataclasses import dataclass

from dask.utils import format_bytes

from dask_zarrops.frontends.graph.vocabulary import remedies_for, some_of
from dask_zarrops.tables import html_table, printable, text_table

_BOX = "border: 1px solid; border-radius: 4px; padding: 2px 8px; overflow-wrap: anywhere"
_MAX_SHOWN = 6
_CHAIN = "display: flex; flex-wrap: wrap; align-items: center; gap: 6px; margin: 8px 0"
_LARGE_BYTES = 1 << 20
NO_REDUCTION = "it has no reduction"
_AGAIN = "the source is read a second time afterwards, so that its blocks need not be kept"


@dataclass(frozen=True)
class ScanReport:
    label: str
    source: str
    steps: tuple[str, ...]
    passes: int
    """The most that it may take."""
    shared_with: int
    """Other reductions answered by the same read."""
    chunks: int
    bytes_to_read: int
    """Decoded, in one pass."""
    bytes_per_task: int
    """With the states of all the reductions that share the read."""
    kept_shape: tuple[int, ...] = ()
    scratch_bytes: int = 0
    """What a change of layout saves and loads again."""
    repeats_chunks: bool = False
    """Whether ``bytes_to_read`` counts some chunks more than once, since several tasks need them."""

    def rows(self) -> list[list[str]]:
        title = f"{self.label} of {self.source}"
        if self.kept_shape:
            title += f", for each of {' × '.join(f'{n:,}' for n in self.kept_shape)} positions"
        passes = "one pass" if self.passes == 1 else f"up to {self.passes} passes"
        chunks = "chunks, some more than once" if self.repeats_chunks else "chunks"
        reads = f"{self.chunks:,} {chunks}, {format_bytes(self.bytes_to_read)}, in {passes}"
        if self.shared_with:
            reads += f", shared with {self.shared_with} more"
        rows = [["fused", title], ["steps", ", ".join(self.steps)], ["reads", reads]]
        if self.scratch_bytes:
            size = format_bytes(self.scratch_bytes)
            rows.append(["scratch", f"{size}, written and read once to change the layout"])
        rows.append(["memory", f"about {format_bytes(self.bytes_per_task)} per task"])
        return [row for row in rows if row[1]]

    def drawing(self) -> str:
        """Return the way from the source to the statistic, as boxes in HTML."""
        texts = self.source, *self.steps, self.label
        boxes = (f'<span style="{_BOX}">{html.escape(printable(text))}</span>' for text in texts)
        return f'<div style="{_CHAIN}">{"→".join(boxes)}</div>'


@dataclass(frozen=True)
class ResultReport:
    name: str
    scans: tuple[ScanReport, ...]
    reasons: tuple[str, ...]
    """Why parts of it are not fused."""
    tasks_before: int
    tasks_after: int
    on_device: bool = False
    """Whether CuPy blocks go to this package's kernels."""
    result_bytes: int = 0
    """Of the result itself, if that is known."""
    coarsenings: tuple[str, ...] = ()
    blocks_read: tuple[str, ...] = ()
    """The arrays whose blocks come from this package's reader, with the steps that are folded in."""
    reads_again: bool = False
    """Whether a source is read a second time, where stock would keep its blocks."""
    stores: tuple[str, ...] = ()
    """The targets of ``da.store`` that this package's tasks write."""
    unfused_bytes: int = 0
    """The size of the stored arrays that are still read as Dask's blocks."""

    @property
    def fused(self) -> bool:
        return bool(self.scans or self.coarsenings) or self.on_device

    @property
    def remedies(self) -> tuple[str, ...]:
        """What could be changed so that more is fused. It is empty where nothing would help."""
        return tuple(remedies_for(self.reasons))

    def rows(self) -> list[list[str]]:
        rows = [["result", self.name], ["ours", self._verdict()]]
        rows += (row for scan in self.scans[:_MAX_SHOWN] for row in scan.rows())
        if len(self.scans) > _MAX_SHOWN:
            rows.append(["fused", f"{len(self.scans) - _MAX_SHOWN} more reductions"])
        if self.on_device:
            rows.append(["fused", "CuPy blocks, each reduced on its device"])
        rows += (["fused", text] for text in self.coarsenings)
        if self.reads_again:
            rows.append(["again", _AGAIN])
        if self.blocks_read:
            rows.append(["blocks", f"our reader gives {some_of(self.blocks_read, '; ')}"])
        if self.stores:
            rows.append(["writes", some_of(self.stores, "; ")])
        has_gained = self.blocks_read or self.stores
        rows += (
            ["not fused", text] for text in self.reasons if text != NO_REDUCTION or not has_gained
        )
        rows += (["try", text] for text in self.remedies)
        if self.scans and self.result_bytes >= _LARGE_BYTES:
            size = format_bytes(self.result_bytes)
            rows.append(["size", f"{size}, held twice while compute joins its blocks"])
        return [*rows, ["tasks", f"{self.tasks_before:,} before, {self.tasks_after:,} after"]]

    def _verdict(self) -> str:
        """Say how much of the job the plugin does."""
        fused_bytes = sum(scan.bytes_to_read // (1 + scan.shared_with) for scan in self.scans)
        if self.scans and not self.unfused_bytes:
            return "part of it" if self.reasons else "all of the reading and reducing"
        if self.scans:
            fused, unfused = map(format_bytes, (fused_bytes, self.unfused_bytes))
            return f"reductions of {fused}; other steps take the blocks of {unfused}"
        parts = {
            "reading": self.blocks_read,
            "coarsening": self.coarsenings,
            "the kernels": self.on_device,
            "writing": self.stores,
        }
        done = [name for name, is_done in parts.items() if is_done]
        return f"only {' and '.join(done)}" if done else "nothing that the plugin adds"


@dataclass(frozen=True, repr=False)
class Explanation:
    results: tuple[ResultReport, ...]
    note: str = ""

    def __repr__(self) -> str:
        tables = [text_table(result.rows(), align="<") for result in self.results]
        return "\n\n".join(filter(None, [*tables, printable(self.note)]))

    def _repr_html_(self) -> str:
        parts: list[str] = []
        for result in self.results:
            parts += (scan.drawing() for scan in result.scans[:_MAX_SHOWN])
            parts.append(html_table(result.rows(), align="left"))
        if self.note:
            parts.append(html_table([["note", self.note]], align="left"))
        return "".join(parts)
