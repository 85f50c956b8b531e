"""Zarr's metadata documents, and what follows from them."""
