"""What users call their arrays, and the steps that Dask and xarray name after inner functions."""

import re
from collections.abc import Iterable
from math import prod

from dask.utils import key_split

from dask_zarrops.plan.expressions import Call, Expr, Input, within
from dask_zarrops.plan.positions import Picks, Positions, covering
from dask_zarrops.plan.sources import Computed, Node
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.array import StoredArray

_MAX_NAMED = 3
_AFFIXES = re.compile(
    r"^_+|^chunk_|(_skip|_chunk|_agg|_combine|_kernel|_inner)?(-aggregate|-partial)?$"
)
_WORDS = {
    "einsum": "dot",
    "moment": "var",
    "arg": "argmin or argmax",
    "nanarg": "nanargmin or nanargmax",
    "arg-reduce": "argmin or argmax",
    "getitem_variadic": "indexing by a mask",
    "getitem": "indexing",
    "histogram-sum": "histogram",
    "pass_extra_kwargs": "map_blocks",
    "custom_nanquantile": "quantile",
    "numbagg_nanquantile": "quantile",
    "custom_quantile": "quantile",
    "nanpolyfit_1d-along-axis": "polyfit",
    "dtype_push": "ffill",
    "push": "ffill",
    "trim": "map_overlap",
    "lambda": "a lambda",
    "wrapper": "apply_ufunc or interp",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
}
_BETTER = {
    "percentile": "da.percentile is approximate and stays so; dask_zarrops.percentile is exact",
    "median": "dask_zarrops.median is exact, and needs no rechunking",
    "quantile": "dask_zarrops.quantile is exact, and needs no rechunking",
    "groupby": "dask_zarrops.groupby takes any labels, stored ones too, and has exact quantiles",
    "histogramdd": "dask_zarrops.histogramdd and histogram2d read the arrays in one fused pass",
}


_OUR_GROUPED = re.compile("grouped (nan)?(sum|mean|var|std|min|max|count|median|quantile)")
_REMEDIES = {
    "persisted or held|already computed": "leave out persist() or load(), and reduce the array as it was opened",
    "another consumer needs": "if the array need not be read only once, compute this result by itself",
    "(read|writes) under a lock": "open it with lock=False",
    "is annotated": "leave dask.annotate out around that step",
    "open for writing": "open the file read-only",
    "after a (reshape|mask)": "reduce before reshaping; for a mask, use where() in place of indexing",
    "read or write files|writes? to its array": "do the reading or the writing in a compute of its own",
    "(within|is over) zarrops.task-memory": "raise zarrops.task-memory, if each thread can have more",
    "(accumulates in|its values are) float16": "convert it to float32 or float64 first",
    "by a lazy mask": "compute the mask first, or use where() in place of indexing",
    "labels are lazy": "load the labels first",
    "steps in a row|computed again for each of": "save an intermediate result, and go on from that",
    "windows roll along more than one axis": "for a sum or an extreme, roll along one axis at a time",
}
"""By a pattern for the reasons that it helps with."""


def user_word(name: object) -> str:
    """For the name of a layer or of a function."""
    word = re.sub(r"-[0-9a-f]{32}.*", "", name) if isinstance(name, str) else key_split(name)
    word = _AFFIXES.sub("", word.strip("<>")).replace("groupby_", "grouped ")
    return _WORDS.get(word, word)


def advice_for(layers: Iterable[object]) -> list[str]:
    """The functions of ours that do what the hook has to leave alone."""
    words = {user_word(name).removeprefix("nan").partition("-")[0] for name in layers}
    words |= {"groupby" for word in words if _OUR_GROUPED.fullmatch(word)}
    if "sliding_window_view" in words:  # Ours have no windows.
        words -= {"median", "quantile"}
    return [text for word, text in _BETTER.items() if word in words]


def remedies_for(reasons: Iterable[str]) -> list[str]:
    """Return what a user could change, where anything would help."""
    text = "\n".join(reasons)
    return [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text)]


def some_of(texts: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(texts))
    more = len(distinct) - _MAX_NAMED
    return separator.join(distinct[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def source_text(inputs: Iterable[Input]) -> str:
    return some_of(filter(None, map(_label, inputs))) or "a dask array"


def steps_of(view: ArrayView) -> list[str]:
    """Return the steps between the read and a view, in the segment that has the most."""
    return max((_steps_in(segment.expression) for segment in view.segments), key=len, default=[])


def _steps_in(expression: Expr) -> list[str]:
    names = []
    for step in within([expression]):
        if isinstance(step, Call):
            names.append(step.operation.name)
        elif isinstance(step, Input) and isinstance(step.source, Node):
            names += [*steps_of(step.source.inputs[0]), step.source.name]
        elif isinstance(step, Input) and isinstance(step.source, Computed) and step.has_picks:
            names.append("groupby lookup")
    return names


def _label(given: Input) -> str:
    if isinstance(given.source, Node):
        return source_text(inner for view in given.source.inputs for inner in view.inputs)
    if not isinstance(array := given.source, StoredArray):
        return ""
    if not given.has_picks and prod(map(len, given.region)) == prod(array.layout.shape):
        return array.location.label
    return f"{array.location.label}[{', '.join(map(_index_text, given.positions))}]"


def _index_text(positions: Positions) -> str:
    if isinstance(positions, Picks):
        return f"{len(positions):,} picked"
    span = covering(positions)
    return f"{span.start}:{span[-1] + 1}" + (f":{span.step}" if span.step > 1 else "")
