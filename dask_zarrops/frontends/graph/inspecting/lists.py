"""Naming the indexing by lists in a graph, for ``explain``."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.frontends.graph.layers import takes
from dask_zarrops.frontends.graph.tasks import outcome_of
from dask_zarrops.plan.sources import Chunks


def indexing_in(graph: HighLevelGraph, names: Iterable[str]) -> list[str]:
    """Return a word for each kind among some layers. A plan keeps no trace of a mere reordering."""
    words = []
    for name in names:
        layer = graph.layers.get(name)
        if type(layer) is MaterializedLayer and takes.is_take(name, layer):
            words.append(outcome_of(partial(_word_for_take, graph, name)))
    return [word for word in dict.fromkeys(words) if isinstance(word, str)]


def _word_for_take(graph: HighLevelGraph, name: str) -> str | None:
    def chunks_of(other: str) -> Chunks:
        return (graph.layers[other].collection_annotations or {})["chunks"]

    source, axis, indices, _ = takes.taking(name, graph.layers[name], chunks_of)
    if np.unique(indices).size < indices.size:
        return None  # Looking up a group's value is a step of the plan.
    if indices.size < sum(chunks_of(source)[axis]):
        return "sel or isel by a list"
    return None if name.startswith("shuffle-") else "sortby"
