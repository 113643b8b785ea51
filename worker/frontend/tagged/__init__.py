"""Qwen and GLM: the file's own template writes the prompt, and tags mark reasoning and calls."""
