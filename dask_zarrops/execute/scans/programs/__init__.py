"""Reducing a task's box by compiled programs: see ``kernels.cpu.programs``.

Importing these modules loads Numba.
"""
