"""Which keys belong to a hierarchy, and so may be deleted with it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.backends.location import METADATA_KEYS, Location
from dask_zarrops.storage.metadata.listed import listed_only
from dask_zarrops.storage.metadata.nodes import Document, Node, members, read_node

_NUMBER = re.compile(r"0|[1-9][0-9]*")
_ANY_CHUNK = re.compile(r"(.*/)?(c|[0-9]+)(\.[0-9]+)*")


class NodeKeys(NamedTuple):
    """The keys that one node's metadata can generate. A group has no separator."""

    path: str
    separator: str = ""
    prefix: str = ""
    counts: tuple[int | None, ...] = ()
    """Objects along each axis; None where the grid is not regular."""

    def has_chunk(self, key: str, or_folder: bool) -> bool:
        """Whether a key in the node names an object or, with ``or_folder``, a folder of them."""
        if not self.separator:
            return False
        if not self.counts:
            return key == (self.prefix or "0")
        numbers = key.split(self.separator)
        if self.prefix and numbers.pop(0) != self.prefix:
            return False
        missing = len(self.counts) - len(numbers)
        return (missing == 0 or (missing > 0 and or_folder and self.separator == "/")) and all(
            _NUMBER.fullmatch(number) and (count is None or int(number) < count)
            for number, count in zip(numbers, self.counts)
        )


class KeySpace:
    """The keys that some arrays and groups can have."""

    def __init__(self, nodes: Iterable[NodeKeys] = (), any_chunk: bool = False) -> None:
        """With ``any_chunk``, whatever is named like a chunk or like metadata belongs too."""
        self.nodes, self.any_chunk = list(dict.fromkeys(nodes)), any_chunk
        self._by_path: dict[str, list[NodeKeys]] = {}
        for node in self.nodes:
            self._by_path.setdefault(node.path, []).append(node)

    @classmethod
    def of(cls, nodes: Mapping[str, Node]) -> "KeySpace":
        return cls(_node_keys(path, node) for path, node in nodes.items())

    @classmethod
    def stored_at(cls, location: Location) -> "KeySpace":
        """Return the keys of what is stored here; only the root's metadata keys if any is damaged."""
        with suppress(SourceError):
            if (root := read_node(location)) is None:
                return cls()
            if root.is_array:
                return cls.of({"": root})
            nodes = {"": root, **members(location)}
            return cls.of(nodes | listed_only(location, nodes))
        return cls([NodeKeys("")])

    def __or__(self, other: "KeySpace") -> "KeySpace":
        return KeySpace([*self.nodes, *other.nodes], self.any_chunk or other.any_chunk)

    def owns(self, key: str) -> bool:
        """Whether a key is one of these. One that ends in a slash is a link to a folder."""
        is_link, steps = key.endswith("/"), key.rstrip("/").split("/")
        if is_link and key[:-1] in self._by_path:
            return True
        if self.any_chunk and (steps[-1] in METADATA_KEYS or _ANY_CHUNK.fullmatch(key)):
            return True
        for depth in range(len(steps)):
            rest = "/".join(steps[depth:])
            for node in self._by_path.get("/".join(steps[:depth]), ()):
                if rest in METADATA_KEYS or node.has_chunk(rest, is_link):
                    return True
        return False


def _node_keys(path: str, node: Node) -> NodeKeys:
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError, AttributeError):
        if node.is_array:
            return NodeKeys(path, *_key_encoding(node.document), _counts(node.document))
    return NodeKeys(path)


def _key_encoding(document: Document) -> tuple[str, str]:
    if document["zarr_format"] == 2:
        return document.get("dimension_separator") or ".", ""
    encoding = document["chunk_key_encoding"]
    encoding = {"name": encoding} if isinstance(encoding, str) else encoding
    separator, prefix = {"default": ("/", "c"), "v2": (".", "")}[encoding["name"]]
    return str((encoding.get("configuration") or {}).get("separator", separator)), prefix


def _counts(document: Document) -> tuple[int | None, ...]:
    if document["zarr_format"] == 2:
        sizes = document["chunks"]
    elif document["chunk_grid"]["name"] == "regular":
        sizes = document["chunk_grid"]["configuration"]["chunk_shape"]
    else:
        return (None,) * len(document["shape"])
    return tuple(-(-length // size) for length, size in zip(document["shape"], sizes, strict=True))
