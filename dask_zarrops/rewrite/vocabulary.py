"""What users call the things that Dask and xarray name after their own inner functions."""

import re
from collections.abc import Iterable

from dask.utils import key_split

_AFFIXES = re.compile(
    r"^_+|^chunk_|(_skip|_chunk|_agg|_combine|_kernel|_inner)?(-aggregate|-partial)?$"
)
_WORDS = {
    "einsum": "dot",
    "moment": "var",
    "arg_agg": "argmin or argmax",
    "arg-reduce": "argmin or argmax",
    "getitem_variadic": "indexing by a mask",
    "getitem": "indexing",
    "histogram-sum": "histogram",
    "_pass_extra_kwargs": "map_blocks",
    "pass_extra_kwargs": "map_blocks",
    "custom_nanquantile": "quantile",
    "numbagg_nanquantile": "quantile",
    "custom_quantile": "quantile",
    "lambda": "a lambda",
}
_BETTER = {
    "percentile": "da.percentile is approximate and stays so; dask_zarrops.percentile is exact",
    "median": "dask_zarrops.median is exact, and needs no rechunking",
    "quantile": "dask_zarrops.quantile is exact, and needs no rechunking",
    "groupby": "dask_zarrops.groupby takes any labels, stored ones too, and has exact quantiles",
    "histogramdd": "dask_zarrops.histogramdd and histogram2d read the arrays in one fused pass",
}


def user_word(name: object) -> str:
    """For the name of a layer or of a function."""
    word = re.sub(r"-[0-9a-f]{32}.*", "", name) if isinstance(name, str) else key_split(name)
    word = _AFFIXES.sub("", word.strip("<>")).replace("groupby_", "grouped ")
    return _WORDS.get(word, word)


def advice_for(layers: Iterable[object]) -> list[str]:
    """The functions of ours that do what the hook has to leave alone."""
    words = {user_word(name).removeprefix("nan").partition("-")[0] for name in layers}
    words |= {"groupby" for word in words if word.startswith("grouped ")}
    return [text for word, text in _BETTER.items() if word in words]
