"""The result of ``summarize`` for a plate."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_zarrops.api.stats.summaries.summary import Summary, as_json
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import html_table, number_text, text_table

FORMAT_VERSION = 1
_ROWS_AT_EACH_END = 12
_OF_THE_HISTOGRAM = ("below range", "above range")


@dataclass(frozen=True, eq=False, repr=False)
class PlateSummary:
    """What :func:`summarize` found in an OME-Zarr plate.

    Attributes
    ----------
    plate : Summary
        Of all the images together, by channel. Its quantiles are exact.
    windows : dict
        The display window of each channel, for the whole plate.
    table : dict
        Columns with a row for each well, field and channel, as ``pandas.DataFrame`` takes them.

    ``summary["B/3/0"]`` is the :class:`Summary` of one field, with all the plate's channels.
    """

    plate: Summary
    _each: Summary
    """By field and channel."""
    _fields: tuple[tuple[str, str], ...]
    """The well and the name of each."""
    _rows: tuple[tuple[int, int], ...]
    """The numbers of a field and of a channel that it has."""

    def __getitem__(self, path: str) -> Summary:
        paths = ["/".join(field) for field in self._fields]
        if path not in paths:
            raise KeyError(f"the plate has no field {path!r}; its first is {paths[0]!r}")
        return replace(self._each[paths.index(path)], channels=self.plate.channels)

    @property
    def windows(self) -> dict[str, tuple[Any, Any]]:
        ends = zip(*(np.asarray(end).tolist() for end in self.plate.window))
        return dict(zip(self.plate.labels, ends))

    @property
    def table(self) -> dict[str, HostArray]:
        fields, channels = np.array(self._rows, np.intp).reshape(-1, 2).T
        wells, names = np.array(self._fields)[fields].T
        columns = {"well": wells, "field": names, "channel": np.array(self.plate.labels)[channels]}
        return columns | {
            name: values[fields, channels] for name, values in self._each.statistics()
        }

    def to_dict(self) -> dict[str, Any]:
        """The summary as strict JSON: ``plate`` as in :meth:`Summary.to_dict`, and ``table`` as lists."""
        table = {name: as_json(column) for name, column in self.table.items()}
        return {"version": FORMAT_VERSION, "plate": self.plate.to_dict(), "table": table}

    def text(self, is_whole: bool = True) -> str:
        """Return the table, or only its two ends, and then the whole plate's figures."""
        return f"{text_table(self._cells(is_whole))}\n\nthe whole plate\n{self.plate!r}"

    def _cells(self, is_whole: bool) -> list[list[str]]:
        columns = {n: c for n, c in self.table.items() if n not in _OF_THE_HISTOGRAM}
        texts = (
            c.tolist() if c.dtype.kind == "U" else map(number_text, c) for c in columns.values()
        )
        rows = list(map(list, zip(*texts)))
        if not is_whole and len(rows) > 2 * _ROWS_AT_EACH_END:
            rows[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [["..."] * len(columns)]
        return [list(columns), *rows]

    def __repr__(self) -> str:
        return self.text(is_whole=False)

    def _repr_html_(self) -> str:
        table = html_table(self._cells(is_whole=False))
        return f"{table}<p>the whole plate</p>{self.plate._repr_html_()}"
