"""The nodes of a plan, one to a file."""
