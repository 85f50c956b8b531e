"""The files that HDF5 has open in this process.

A library goes on reading the file that it opened, even after another has taken its name. And what it
has yet to flush is in no file at all.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dask_zarrops.storage.backends import system
from dask_zarrops.storage.backends.spans import FileStamp

_ALL_FILES, _FILE_OBJECTS, _READ_ONLY = 0x1F, 1, 0
"""H5F_OBJ_ALL, H5F_OBJ_FILE and H5F_ACC_RDONLY."""
_MAX_PATH_BYTES = 4096
_library = cache(ctypes.CDLL)


class _Handle(NamedTuple):
    stamp: FileStamp
    intent: int


def is_open_otherwise(path: str, stamp: FileStamp, library: str) -> bool:
    """Whether h5py or netCDF4 has that path open for writing, or has an older file of that name."""
    if library not in sys.modules:
        return False
    handles = _of_h5py(path) if library == "h5py" else _of_netcdf4(path)
    return any(
        handle.intent != _READ_ONLY or not handle.stamp.is_same_file(stamp) for handle in handles
    )


def _of_h5py(path: str) -> Iterator[_Handle]:
    h5py = sys.modules["h5py"]
    for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if not file.valid or file.get_access_plist().get_driver() != h5py.h5fd.SEC2:
            continue
        stamp = FileStamp.of(file.get_vfd_handle())
        if os.path.abspath(os.fsdecode(file.name)) == path or stamp.is_same_file(
            FileStamp.of(path)
        ):
            yield _Handle(stamp, file.get_intent())


def _of_netcdf4(path: str) -> Iterator[_Handle]:
    """Yield netCDF4's handles of a file. It hides them, so the HDF5 that it links to is asked.

    Windows would not find those functions, but there an open file cannot be replaced.
    """
    if system.is_windows():
        return
    hdf5 = _library(sys.modules["netCDF4._netCDF4"].__file__)
    count = max(0, hdf5.H5Fget_obj_count(ctypes.c_int64(_ALL_FILES), _FILE_OBJECTS))
    files, name = (ctypes.c_int64 * count)(), ctypes.create_string_buffer(_MAX_PATH_BYTES)
    hdf5.H5Fget_obj_ids(ctypes.c_int64(_ALL_FILES), _FILE_OBJECTS, ctypes.c_size_t(count), files)
    for file in map(ctypes.c_int64, files):
        hdf5.H5Fget_name(file, name, ctypes.c_size_t(len(name)))
        if os.fsdecode(name.value) == path:
            descriptor, intent = ctypes.POINTER(ctypes.c_int)(), ctypes.c_uint()
            hdf5.H5Fget_vfd_handle(file, ctypes.c_int64(0), ctypes.byref(descriptor))
            hdf5.H5Fget_intent(file, ctypes.byref(intent))
            yield _Handle(FileStamp.of(descriptor[0]), intent.value)
