"""Places that hold objects: local folders and zarr stores."""
