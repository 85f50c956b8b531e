"""The layers whose functions we do not know, any of which may write to an array that the graph reads.

Stock reads each block once, and before anything that is made from it. A job that changes its source
in place relies on that, so a read that such a layer follows must not be repeated or put off.
"""

import dis
import re
from collections.abc import Collection, Mapping, Set
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends.graph.inspecting.contents import codes_in, is_users_function, objects_in
from dask_zarrops.frontends.graph.layers.gatherings import is_gathering
from dask_zarrops.frontends.graph.layers.reads import may_read_zarr
from dask_zarrops.frontends.graph.layers.stores import is_store
from dask_zarrops.frontends.graph.tasks import ancestors, consumers_in, descendants

_KNOWN = {
    *("abc", "builtins", "collections", "contextlib", "copy", "datetime", "enum", "functools"),
    *("inspect", "itertools", "math", "numbers", "operator", "re", "types", "typing", "warnings"),
    *("_functools", "_operator", "_thread", "cytoolz", "tlz", "toolz"),
    *("dask", "distributed", "flox", "numpy", "xarray"),
}
"""Packages that only compute, but whose objects may hold functions from elsewhere."""
_KNOWN_THROUGHOUT = {
    *("bottleneck", "cftime", "dask_image", "numbagg", "opt_einsum", "pandas"),
    *("allel", "numba", "scipy", "sgkit", "skimage", "xclim"),
}
_MAY_DO_IO = re.compile(
    r"(open|load|save|dump|imread|imsave|read_|write|from_zarr|fromfile|tofile|memmap|store).*"
    r"|(.*_)?to_(csv|hdf.*|icechunk|netcdf|npy_stack|npz|parquet|pickle|zarr)"
    r"|__import__|config|eval|exec|getattr|globals|vars"
)
"""The names in those packages that read or write, or that can reach anything."""
_IMPORT = dis.opmap["IMPORT_NAME"]


class UnknownFunctions:
    """Finds the layers that run a function which may read or write.

    It looks into a layer only when it is asked about, since that takes time for each task.
    """

    def __init__(self, graph: HighLevelGraph, dependencies: Mapping[str, set[str]]) -> None:
        self._graph, self._dependencies = graph, dependencies
        self._is_unknown: dict[str, bool] = {}

    def after(self, names: Collection[str], among: Set[str]) -> set[str]:
        """Return the layers made from these that run an unknown function, or are handed one's result.

        Such a result, like a Zarr array that is passed through ``dask.delayed``, may be a way to write.
        Only the layers ``among`` those that will run are looked into.
        """
        layers = self._graph.layers
        later = {n for n in descendants(self._consumers, names) if n in among and n in layers}
        beside = {
            n for n in ancestors(self._dependencies, later) - later if n in among and n in layers
        }
        handed = descendants(self._consumers, filter(self.runs_one, beside))
        return {name for name in later if name in handed or self.runs_one(name)}

    @cached_property
    def _consumers(self) -> dict[str, set[str]]:
        return consumers_in(self._dependencies)

    def only_computes(self, name: str) -> bool:
        return not (is_store(self._graph.layers[name]) or self.runs_one(name))

    def runs_one(self, name: str) -> bool:
        """Whether a layer runs a function which may read or write.

        Where ``da.store`` writes is known, and is for ``Overwrites`` to judge.
        """
        if name not in self._is_unknown:
            layer = self._graph.layers[name]
            is_ours = type(layer) is OutputLayer or str(name).startswith("zarr-")
            is_read = may_read_zarr(layer) or str(name).startswith("original-")
            # A gathering is slow to look into, and xarray's holds the Zarr arrays that are read.
            is_known = is_ours or is_read or is_store(layer) or is_gathering(layer)
            suspects = [] if is_known else objects_in([layer], _is_suspect)
            self._is_unknown[name] = any(map(may_do_io, suspects))
        return self._is_unknown[name]


def _is_suspect(kind: type) -> bool:
    is_code = issubclass(kind, FunctionType | BuiltinFunctionType | ModuleType | type)
    return is_code or kind is np.memmap or _package_of(kind) not in _KNOWN


def may_do_io(value: Any) -> bool:
    """Whether a function, a module or an object that a graph holds may do more than compute.

    Of the user's own function only the code is judged; ``objects_in`` goes on to what it refers to.
    """
    if isinstance(value, FunctionType) and is_users_function(value):
        return any(
            _IMPORT in code.co_code[::2] or any(map(_MAY_DO_IO.fullmatch, code.co_names))
            for code in codes_in(value.__code__)
        )
    if callable(value) and _MAY_DO_IO.fullmatch(str(getattr(value, "__name__", ""))):
        return True
    return type(value) is np.memmap or _package_of(value) not in _KNOWN | _KNOWN_THROUGHOUT


def _package_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # Its __module__ may be that of a function that it wraps.
        module = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, BuiltinFunctionType):
        module = value.__module__ or type(value.__self__).__module__
    else:
        module = value.__module__ if isinstance(value, type) else type(value).__module__
    return str(module).partition(".")[0]
