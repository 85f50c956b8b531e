"""Importing this gives every xarray ``DataArray`` and ``Dataset`` the accessor ``zarrops``."""

import xarray

from dask_zarrops.api.labelled.accessors import Accessor

xarray.register_dataarray_accessor("zarrops")(Accessor)
xarray.register_dataset_accessor("zarrops")(Accessor)
