"""Finding what a path into an HDF5 or netCDF-4 file stands for."""

from importlib import import_module

from dask_zarrops.errors import SourceNotFoundError, ZarropsError
from dask_zarrops.storage.hdf5 import files, members, netcdf
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.opening import listing, not_an_array
from dask_zarrops.storage.reference import HDF5Reference


def hdf5_hierarchy(path: str, name: str, must_be_array: bool = False) -> Hierarchy:
    name = f"/{name.strip('/')}"
    with files.open_file(path) as file:
        is_netcdf = netcdf.is_netcdf(file, path)
        root = files.linked(file, files.stored_name(file, name) if is_netcdf else name)
        if root is None:
            held = listing(files.datasets_in(file) or map(str, file))
            raise SourceNotFoundError(f"{path} has no {name[1:]!r}; it holds {held}")
        if must_be_array and not isinstance(root, import_module("h5py").Dataset):
            raise not_an_array(path + name.rstrip("/"), list(files.datasets_in(root)))
        hierarchy = Hierarchy(Container.HDF5)
        if is_netcdf:
            try:
                return netcdf.netcdf_hierarchy(file, path, name)
            except ZarropsError:
                raise
            except Exception as error:  # h5netcdf has many ways to reject a file.
                cause = (
                    "install the netcdf extra" if isinstance(error, ImportError) else repr(error)
                )
                hierarchy.not_carried.append(
                    f"what netCDF makes of {path}: it is taken as plain HDF5, so xarray may read "
                    f"the copy differently ({cause})"
                )
        members.visit(hierarchy, HDF5Reference(path, name), "", root, set())
        members.name_dimensions(hierarchy, file)
    return hierarchy
