"""Choosing which of the reductions that were recognised to fuse, and which share a read."""
