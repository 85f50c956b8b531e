"""``to_zarr`` and ``copy``: checking arguments, opening sources, and handing them to the writer."""
