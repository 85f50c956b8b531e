"""Copying arrays and whole hierarchies."""
