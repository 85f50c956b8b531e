"""What a plan costs in decoded bytes, memory and tasks, and whether that beats stock Dask."""
