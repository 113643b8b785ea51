"""A stand-in for a Strix Halo and its HIP runtime. docs/gpu-testing.md describes it."""
