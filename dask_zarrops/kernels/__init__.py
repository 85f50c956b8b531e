"""Loops over one block. ``backends.Kernels`` lists them; generic, cpu and cuda each provide them."""
