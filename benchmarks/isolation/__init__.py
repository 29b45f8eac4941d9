"""What one account can do to another. `python -m benchmarks.isolation` measures it."""
