"""Models with random weights, at any size, for tests and benchmarks."""
