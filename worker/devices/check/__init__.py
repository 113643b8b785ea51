"""The self-test: each kernel against the CPU, and the rates that kernels reach."""
