"""From what users give, an array or a graph of Dask's, to a plan."""
