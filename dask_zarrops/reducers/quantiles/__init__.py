"""Exact quantiles: by sorting, from a table, or by a search over several passes."""
