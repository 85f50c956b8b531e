"""Opening HDF5 files, and finding out which files a dataset really needs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.hdf5.texts import UNDECODABLE

_RENAMED = "_nc4_non_coord_"
"""Before the name of a netCDF variable that shares it with a dimension, but is not its coordinate."""
_NOT_A_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Filter(NamedTuple):
    code: int
    flags: int
    options: tuple[int, ...]
    name: bytes

    @property
    def label(self) -> str:
        """Its name, without the web address that plugins append."""
        return self.name.decode(errors=UNDECODABLE).partition(";")[0] or str(self.code)


def is_hdf5(path: str) -> bool:
    """Whether a file has HDF5's signature: at 0, or after a user block of 512 bytes times 2**n."""
    with open(path, "rb") as file:
        for offset in (0, *(512 << power for power in range(20))):
            file.seek(offset)
            if file.read(8) == _SIGNATURE:
                return True
    return False


def is_h5py_object(value: object) -> bool:
    return type(value).__module__.startswith("h5py")


def open_file(path: str) -> Any:
    try:
        h5py = import_module("h5py")
    except ImportError as error:
        raise SourceError(f"{path} is HDF5, which needs h5py: install the hdf5 extra") from error
    load_filters()
    if not os.path.exists(path):
        raise SourceNotFoundError(f"{path} was deleted, or this process cannot see it")
    try:
        return h5py.File(path, "r")
    except BlockingIOError:  # The caller's own process has it open for writing.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        raise SourceError(f"cannot open {path}: {error}") from error


@cache
def load_filters() -> None:
    """Import hdf5plugin if it is there, which gives this process Blosc, Bitshuffle, Zstd and more."""
    with suppress(ImportError):
        import_module("hdf5plugin")


def linked(group: Any, name: str) -> Any:
    """Return a group's member, or None if the link is absent, broken or leads round in a loop."""
    with suppress(RuntimeError, OSError):
        return group.get(name)
    return None


def stored_name(file: Any, name: str) -> str:
    """The HDF5 name of what netCDF calls ``name``."""
    group, _, last = name.rpartition("/")
    renamed = f"{group}/{_RENAMED}{last}"
    return name if linked(file, renamed) is None else renamed


def datasets_in(group: Any) -> dict[str, Any]:
    """Return the datasets at any depth, under netCDF's names and without its bare dimensions."""
    items: dict[str, Any] = {}
    group.visititems(items.__setitem__)
    return {
        str(name).replace(_RENAMED, ""): item
        for name, item in items.items()
        if isinstance(item, import_module("h5py").Dataset) and not _is_bare_dimension(item)
    }


def _is_bare_dimension(dataset: Any) -> bool:
    name = dataset.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_NOT_A_VARIABLE)


def filters_of(dataset: Any) -> list[Filter]:
    properties = dataset.id.get_create_plist()
    return [Filter(*properties.get_filter(i)) for i in range(properties.get_nfilters())]


def missing_filters(dataset: Any) -> str:
    """A sentence about the filters that this process cannot run; empty if it can run them all."""
    is_there = import_module("h5py").h5z.filter_avail
    names = [step.label for step in filters_of(dataset) if not is_there(step.code)]
    advice = "install hdf5plugin wherever tasks run, which has the common ones"
    return f"HDF5 lacks its filter {', '.join(names)}; {advice}" if names else ""


def address_of(item: Any) -> int:
    """Where a dataset or group is within its own file."""
    return int(import_module("h5py").h5o.get_info(item.id).addr)


def path_and_name(item: Any) -> tuple[str, str]:
    """What a task has to open to get this very dataset or group."""
    file, path = item.file, os.path.abspath(item.file.filename)
    if file.driver not in ("sec2", "stdio", "windows"):
        raise SourceError(
            f"tasks open an HDF5 file by its name, which its {file.driver} driver may "
            "not reflect; pass the path of a file on disk"
        )
    if file.driver == "sec2" and not (
        os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.id.get_vfd_handle()))
    ):
        raise SourceError(
            f"{path} is not the file that h5py has open: it was moved or replaced, or the working "
            "directory has changed; pass the file's path"
        )
    if file.mode != "r":
        file.flush()
    # Reached through a soft link and then an external one, it has a name from the other file.
    if item.name and file.get(item.name) == item:
        return path, item.name
    if file["/"] == item:
        return path, "/"
    if name := file.visititems(lambda name, other: name if other == item else None):
        return path, name
    raise SourceError(f"tasks open a dataset by its name, and this one has none in {path}")


def check_sources(dataset: Any) -> None:
    if missing := next(missing_sources(dataset), None):
        raise SourceError(
            f"the virtual dataset's source {missing} is missing, so that part would read as fill. "
            "Restore it, or pass dask.array.from_array(dataset) to take the fill as values"
        )


def missing_sources(dataset: Any, seen: frozenset[tuple[str, str]] = frozenset()) -> Iterator[str]:
    """The sources of a virtual dataset that HDF5 cannot find, and silently reads as fill."""
    if not dataset.is_virtual:
        return
    virtual_file = os.path.abspath(dataset.file.filename)
    properties = dataset.id.get_create_plist()
    sources = dict.fromkeys(
        (properties.get_virtual_filename(i), properties.get_virtual_dsetname(i))
        for i in range(properties.get_virtual_count())
    )
    for file_name, name in sources:
        if "%b" in file_name + name:  # A pattern, which stands for as many as there are.
            continue
        path = _source_file(file_name.replace("%%", "%"), virtual_file)
        if path is None:
            yield f"{name} in {file_name}"
        elif (path, name) in seen:
            raise SourceError(f"the virtual dataset {name} in {path} is a source of itself")
        else:
            with open_file(path) as file:
                if isinstance(source := file.get(name), type(dataset)):
                    yield from missing_sources(source, seen | {(path, name)})
                else:
                    yield f"{name} in {file_name}"


def _source_file(name: str, virtual_file: str) -> str | None:
    """Look where HDF5 does: as it is if absolute, under each prefix, beside the file, and here."""
    if name == ".":
        return virtual_file
    beside, really_beside = map(os.path.dirname, (virtual_file, os.path.realpath(virtual_file)))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", beside).split(os.pathsep)
    folders = *filter(None, prefixes), beside, os.getcwd(), really_beside
    relative = os.path.basename(name) if os.path.isabs(name) else name
    tried = [os.path.join(folder, relative) for folder in folders]
    if os.path.isabs(name):
        tried.insert(0, name)
    return next((path for path in tried if os.path.isfile(path) and is_hdf5(path)), None)
