"""What a job is to compute. Nothing here knows of Dask's graphs or does any I/O."""
