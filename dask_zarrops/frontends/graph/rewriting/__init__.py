"""Putting our tasks into a graph in place of stock's."""
