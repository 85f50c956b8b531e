"""From a plan to the boxes of its tasks, and what those will cost. It is all arithmetic."""
