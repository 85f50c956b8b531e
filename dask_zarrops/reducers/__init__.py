"""Reducers, whose states are arrays with a row for each cell, and the statistics made of them."""
