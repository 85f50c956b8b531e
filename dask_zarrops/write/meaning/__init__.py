"""Keeping what values mean: missing values, packing and dimension names, for every kind of write."""
