"""The filters at the start of a chain that map values to values, which numcodecs can undo alone."""

from typing import Any

import numcodecs
import numpy as np

from dask_zarrops.storage.codecs.chains import chain_of, plain_name
from dask_zarrops.storage.metadata.nodes import Document

_DTYPE_KEYS = {
    "astype": ("decode_dtype", "encode_dtype"),
    "bitround": ("", ""),
    "delta": ("dtype", "astype"),
    "fixedscaleoffset": ("dtype", "astype"),
    "quantize": ("dtype", "astype"),
}
"""Where each filter's configuration names the type that it takes, and the type that it gives."""


def split_filters(document: Document, dtype: np.dtype) -> tuple[list[Any], Document, np.dtype]:
    """Return the leading filters, the metadata without them, and the type that the last one gives."""
    filters = []
    for name, config in chain_of(document):
        if (name := plain_name(name)) not in _DTYPE_KEYS:
            break
        takes, gives = (np.dtype(config.get(key) or dtype) for key in _DTYPE_KEYS[name])
        if takes != dtype or not (takes.isnative and gives.isnative):
            break
        filters.append(numcodecs.get_codec({**config, "id": name}))
        dtype = gives
    key = "codecs" if document["zarr_format"] == 3 else "filters"
    listed = document.get(key) or []
    rest = {**document, key: listed[len(filters) :]}
    if key == "codecs":  # A transpose or a shard after a filter would change the values' order.
        is_plain = chain_of(rest)[0][0] == "bytes"
    else:  # A filter may stand in the compressor's place.
        is_plain = 0 < len(filters) <= len(listed) and np.dtype(document["dtype"]).isnative
    return filters if is_plain else [], rest, dtype
