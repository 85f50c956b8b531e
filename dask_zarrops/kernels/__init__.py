"""Loops over one block: Numba for NumPy blocks, CUDA through CuPy for CuPy blocks."""
