"""HDF5 files, presented as Zarr hierarchies so that everything else can read them."""
