"""Each statistic as a small frozen value that can start, update, seal and merge a state."""
