"""Speed and memory, as ratios in one run. See docs/benchmarks.md."""
