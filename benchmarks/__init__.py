"""Speed and memory, as ratios to peers in one run. See docs/benchmarks.md."""
