"""The open arrays that this package is tested to read and write exactly as zarr does."""

from collections.abc import Iterator
from typing import Any

import zarr
from zarr.storage import MemoryStore

from dask_zarrops.storage.backends import stores
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.metadata.layout import Layout

_STORES = "IcechunkStore", "ManifestStore"
_BUFFERS = "buffer", "ndbuffer"
_LIMITS = "async.timeout", "codec_pipeline.max_decompressed_nbytes"


def reason_to_use_zarr(array: zarr.Array[Any], layout: Layout) -> str | None:
    """Why zarr itself must read and write this array, or None if we may. It does no I/O."""
    store, dtype = array.store, array.dtype
    if not (
        stores.is_plain(store) or type(store) is MemoryStore or type(store).__name__ in _STORES
    ):
        return f"its store, a {type(store).__name__}, may do more than hold its chunks"
    if dtype.kind not in "biufc" or not dtype.isnative or not layout.shape:
        return f"its values are {dtype}" if layout.shape else "it has no axes"
    for part in _machinery(array):
        if type(part).__module__.partition(".")[0] not in ("zarr", "numcodecs", "zarrs"):
            return f"zarr is set to use {type(part).__name__}"
    if not isinstance(layout.codec, DirectCodec):
        return "its codecs are run by zarr"
    if not uses_host_buffers():
        return "zarr is set to use buffers of another kind, such as a GPU's"
    if zarr.config.get("codec_pipeline.validate_checksums", True) is False:
        return "zarrs is set not to check checksums"
    limits = (f"zarr's {name} is set" for name in _LIMITS if zarr.config.get(name, None))
    return next(limits, None)


def uses_host_buffers() -> bool:
    return all(zarr.config.get(name).startswith("zarr.buffer.cpu.") for name in _BUFFERS)


def _machinery(array: zarr.Array[Any]) -> Iterator[object]:
    """The pipeline and codecs, any of which zarr's configuration may have replaced."""
    yield array._async_array.codec_pipeline
    metadata: Any = array.metadata
    if metadata.zarr_format == 2:
        yield from filter(None, [metadata.compressor, *(metadata.filters or ())])
    else:
        for codec in metadata.codecs:
            yield from (codec, *getattr(codec, "codecs", ()))
