"""All that is particular to CuPy blocks: their kernels, streams, residency and placement."""
