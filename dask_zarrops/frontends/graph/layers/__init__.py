"""Recognising each kind of layer that Dask, xarray and flox make, by checking its tasks."""
