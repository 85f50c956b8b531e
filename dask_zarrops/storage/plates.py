"""Finding the images of an OME-Zarr plate: one for each field of view in each well."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.metadata.ome import listed_paths
from dask_zarrops.storage.opening import StoredNode, array_at, node_at

_LOOKUPS_AT_ONCE = 16
"""A plate has thousands of small documents, and a remote store takes a round trip for each."""


class Field(NamedTuple):
    well: str
    """Its path, such as ``B/3``."""
    name: str
    array: StoredNode
    """The full-resolution level."""


def fields_in(plate: StoredNode) -> list[Field]:
    """Return a plate's fields of view, in the order of its metadata."""
    wells = listed_paths(plate.node.attributes, "plate", plate.location.label) or []
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        fields = list(chain.from_iterable(pool.map(partial(_in_well, plate), wells)))
    if not fields:
        raise SourceError(f"the plate {plate.location.label} lists no images")
    return fields


def _in_well(plate: StoredNode, path: str) -> list[Field]:
    try:
        well = node_at(plate.location.child(path))
        names = listed_paths(well.node.attributes, "well", well.location.label)
        if names is None:
            raise SourceError(
                f"{well.location.label} is listed as a well, but has no list of images"
            )
        return [Field(path, name, array_at(node_at(well.location.child(name)))) for name in names]
    except SourceNotFoundError as error:
        raise SourceNotFoundError(f"the well {path} of this plate is incomplete: {error}") from None
