"""A stand-in for a Strix Halo and its HIP runtime. docs/internals/gpu-testing.md describes it."""
