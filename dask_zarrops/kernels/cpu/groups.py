"""Runs of equal labels, found by compiled loops and laid out for them."""

from collections.abc import Callable
from math import prod
from typing import Protocol

import numpy as np

from dask_zarrops.kernels.batches import Batch, Runs
from dask_zarrops.kernels.blocks import HostArray, bits_of
from dask_zarrops.kernels.cpu import group_loops as loops
from dask_zarrops.kernels.cpu import scatter_loops
from dask_zarrops.kernels.generic import groups as generic
from dask_zarrops.kernels.keys import KeySpans


def find_runs(labels: HostArray, row_length: int) -> tuple[HostArray, HostArray]:
    if labels.dtype.kind not in "biufmM":
        return generic.find_runs(labels, row_length)
    starts, bits = np.empty(labels.size + 1, np.intp), bits_of(labels)
    bits.flags.writeable = False
    run_labels = np.empty_like(bits)
    count = loops.run_starts(bits, row_length, starts, run_labels)
    return starts[: count + 1], run_labels[:count].view(labels.dtype)


def mark_new(labels: HostArray, table: HostArray, unknown: int) -> HostArray:
    new = np.empty_like(labels)
    return new[: loops.unmarked(labels, table, unknown, new)]


def find_spans(keys: HostArray, cells: HostArray, spans: KeySpans) -> HostArray:
    numbers = np.empty(keys.size, np.intp)
    cells = np.require(cells, requirements="W")
    loops.span_numbers(keys, cells, spans.firsts, spans.lows, spans.highs, numbers)
    return numbers


class GroupLoops(Protocol):
    sum_runs: Callable[..., None]
    spread_runs: Callable[..., None]
    extreme_runs: Callable[..., None]


def loops_for(runs: Runs) -> GroupLoops:
    return scatter_loops if runs.are_single_values else loops


def row_runs(batch: Batch, offsets: HostArray) -> loops.RowRuns:
    """Return a batch's runs as the loops take them. ``offsets`` has each row's cell within a group."""
    runs = batch.groups
    assert runs is not None
    outer = runs.shape[: runs.row_axis]
    turns = np.broadcast_to(np.arange(prod(outer)).reshape(outer), batch.shape[: runs.row_axis])
    cells = runs.slots * prod(batch.targets.tile)
    return loops.RowRuns(offsets.astype(np.intp), turns.flatten(), runs.firsts, runs.starts, cells)
