"""Chains of codecs as metadata lists them, and undoing their outer part before zarr sees it."""

from collections.abc import Iterator
from math import prod
from typing import TypeAlias

import numcodecs
from numcodecs.compat import ensure_bytes

from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.codecs.bounded import COMPRESSORS, decompressed
from dask_zarrops.storage.metadata.nodes import Document

Chain: TypeAlias = list[tuple[str, Document]]
"""Each codec's name and configuration, in the order of encoding."""

_CHECKS_AND_SHUFFLES = {
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3", "base64", "shuffle")
}
_STRINGS = {"vlen-utf8", "vlen-bytes"}
_MAX_STRING_BYTES = 2 << 30
_SLACK_BYTES = 1 << 20
_MAX_BYTES_ADDED_TO_ELEMENT = 64
"""A filter may widen an element, and a shard of one-element chunks indexes and frames each."""


def named(codec: Document | str) -> tuple[str, Document]:
    """A codec's name and configuration, from either format."""
    if isinstance(codec, str):
        return codec, {}
    if "id" in codec:
        return codec["id"], {key: value for key, value in codec.items() if key != "id"}
    return codec["name"], codec.get("configuration") or {}


def chain_of(document: Document) -> Chain:
    if document["zarr_format"] == 3:
        return [named(codec) for codec in document["codecs"]]
    chain = [*(document.get("filters") or []), document.get("compressor")]
    return [named(codec) for codec in chain if codec]


def codec_names(chain: Chain) -> Iterator[str]:
    """Every name in a chain, those inside shards included."""
    for name, config in chain:
        yield name
        nested = [*config.get("codecs", []), *config.get("index_codecs", [])]
        yield from codec_names([named(codec) for codec in nested])


def max_encoded_bytes(chain: Chain, shape: tuple[int, ...], itemsize: int) -> int:
    """Return a bound on the bytes that a chunk takes up at any point in its chain."""
    names = {plain_name(name) for name in codec_names(chain)}
    if any(name.startswith("vlen-") for name in names):
        return _MAX_STRING_BYTES
    widens = names - COMPRESSORS - _CHECKS_AND_SHUFFLES - {"bytes", "transpose"}
    added_bytes = _MAX_BYTES_ADDED_TO_ELEMENT if widens else 0
    return _SLACK_BYTES + prod(shape) * (2 * itemsize + added_bytes)


def inner_length(chain: Chain) -> int:
    """How many codecs come before the run of compressors and checksums that ends a chain."""
    length = inner = len(chain)
    while length and plain_name(chain[length - 1][0]) in COMPRESSORS | _CHECKS_AND_SHUFFLES:
        length -= 1
        inner = length if plain_name(chain[length][0]) in COMPRESSORS else inner
    return inner


def with_inner_codecs(document: Document) -> Document:
    """The metadata of an array whose chunks are what ``unwrapped`` gives."""
    length = inner_length(chain_of(document))
    if document["zarr_format"] == 3:
        return {**document, "codecs": document["codecs"][:length]}
    filters = document.get("filters") or []
    compressor = document.get("compressor") if length > len(filters) else None
    return {**document, "filters": filters[:length] or None, "compressor": compressor}


def unwrapped(chain: Chain, data: Bytes, elements: int, max_bytes: int) -> Bytes:
    """A chunk with its outer compressors undone. Raises ValueError if it is far too large."""
    length = inner_length(chain)
    for name, config in reversed(chain[length:]):
        name = plain_name(name)
        if name in COMPRESSORS:
            data = decompressed(name, config, data, max_bytes)
        else:
            data = ensure_bytes(numcodecs.get_codec({**config, "id": name}).decode(data))
    holds_strings = length and chain[length - 1][0] in _STRINGS
    if holds_strings and (count := int.from_bytes(data[:4], "little")) != elements:
        raise ValueError(f"it says that it holds {count} strings, but a chunk has {elements}")
    return data


def plain_name(name: str) -> str:
    """Return a codec's name without the prefix that format 3 gives to numcodecs' codecs."""
    return name.removeprefix("numcodecs.")
