"""A graph that is being rewritten, and what has been done to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from typing import NamedTuple

from dask.highlevelgraph import HighLevelGraph, Layer

from dask_zarrops.execute.layers import LayerBuilder
from dask_zarrops.frontends.graph.tasks import Finding, Unfusable, ancestors, outcome_of


class Change(Enum):
    READ, COARSENED, WRITTEN, DECLINED = range(4)


class Note(NamedTuple):
    """What a rule did to a layer, or why it did nothing, for ``explain`` to show."""

    change: Change
    text: str


class Draft:
    """A copy of the graph for rules to edit. The layers themselves are shared, and never changed."""

    def __init__(
        self, original: HighLevelGraph, dependencies: dict[str, set[str]], outputs: set[str]
    ) -> None:
        self.original, self.outputs, self._before = original, outputs, dependencies
        self.layers: dict[str, Layer] = dict(original.layers)
        self.needs = dict(dependencies)
        self.notes: dict[str, list[Note]] = defaultdict(list)
        self.only_look: set[str] = set()
        """Layers of ours that neither change nor hand on the blocks that they take."""
        self._replaced: set[str] = set()

    def put(self, name: str, layer: Layer, needs: Iterable[str]) -> None:
        """Add a layer, or replace one with another that has the same keys."""
        if name in self._before:
            self._replaced.add(name)
        self.layers[name], self.needs[name] = layer, set(needs)

    def put_all(self, built: LayerBuilder) -> None:
        for name, layer in built.layers.items():
            self.put(name, layer, built.dependencies[name])

    def note(self, name: str, change: Change, text: str) -> None:
        self.notes[name].append(Note(change, text))

    def attempt(self, name: str, step: str, rule: Callable[[], Finding]) -> Finding | None:
        """Return a rule's result. If it declines, note why and return None."""
        if not isinstance(outcome := outcome_of(rule), Unfusable):
            return outcome
        self.note(name, Change.DECLINED, f"{step}: {outcome}")
        return None

    def live(self) -> set[str]:
        return ancestors(self.needs, self.outputs) & self.layers.keys()

    def finished(self) -> HighLevelGraph:
        if not self._replaced:
            return self.original
        # Culling would drop these too, but only after materialising and fusing them.
        dead = ancestors(self._before, self._replaced) - self.live()
        dead -= ancestors(self.needs, self.layers.keys() - dead)
        kept = {name: layer for name, layer in self.layers.items() if name not in dead}
        return HighLevelGraph(kept, {name: self.needs[name] for name in kept})
