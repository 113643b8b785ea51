"""Model files: GGUF, the layouts of its tensors, downloads and conversion."""
