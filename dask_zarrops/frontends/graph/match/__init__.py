"""Recognising stock Dask's reductions, and saying each as a request to a scan."""
