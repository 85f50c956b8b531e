"""From a plan to batches, tasks and a tree of merges."""
