"""Finding unknown chunk sizes, and where each block then goes."""
