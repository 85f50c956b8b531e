"""What ``copy`` is given to copy, and how a later call knows it for the same."""

import glob
import os
import sys
from contextlib import ExitStack
from typing import Any

from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.errors import SourceError
from dask_zarrops.frontends.combining import combined, groups_in
from dask_zarrops.frontends.datasets import dataset_hierarchy
from dask_zarrops.frontends.files import file_hierarchy
from dask_zarrops.frontends.graph.inspecting.origins import origins_of
from dask_zarrops.storage.backends.paths import local_path
from dask_zarrops.storage.hdf5.files import is_h5py_object, path_and_name
from dask_zarrops.storage.hdf5.opening import hdf5_hierarchy
from dask_zarrops.storage.hierarchy import Hierarchy, zarr_hierarchy
from dask_zarrops.storage.opening import find_node
from dask_zarrops.write.origins import Origins


def hierarchy_of(
    source: Any, settings: Settings, storage_options: dict[str, Any] | None, open_files: ExitStack
) -> Hierarchy:
    """Open anything that ``copy`` takes. Files that xarray keeps open are added to ``open_files``."""
    if is_h5py_object(source):
        return hdf5_hierarchy(*path_and_name(source))
    if (xarray := sys.modules.get("xarray")) and isinstance(source, xarray.Dataset):
        return dataset_hierarchy(source, settings)
    if isinstance(source, str) and (path := local_path(source)) and not os.path.lexists(path):
        source = sorted(glob.glob(path)) or source
    if isinstance(source, list | tuple):
        return _of_files(source, settings, open_files)
    in_file = file_hierarchy(source, settings, must_be_array=False)
    return in_file or zarr_hierarchy(find_node(source, storage_options))


def _of_files(
    sources: list[Any] | tuple[Any, ...], settings: Settings, open_files: ExitStack
) -> Hierarchy:
    paths = [local_path(s) if isinstance(s, str | os.PathLike) else None for s in sources]
    if not paths or None in paths:
        raise SourceError("a list of sources must have the paths of one or more local files")
    files = list(filter(None, paths))
    hierarchy = dataset_hierarchy(combined(files, open_files), settings)
    hierarchy.not_carried += [
        f"{name}: only the files' roots are combined" for name in groups_in(files[0])
    ]
    return hierarchy


def origins_in(hierarchy: Hierarchy) -> Origins:
    if hierarchy.lazy:
        return origins_of(HighLevelGraph.merge(*(array.dask for array in hierarchy.lazy.values())))
    return Origins(tuple(array.location for array in hierarchy.arrays.values()))


def lasting_name(hierarchy: Hierarchy, path: str) -> object:
    if path not in hierarchy.lazy:
        return hierarchy.arrays[path].location.lasting_name()
    return hierarchy.lazy[path].name
