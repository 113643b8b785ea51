"""Converts a Hugging Face checkpoint of a small family to Q8_0, as llama.cpp would, without torch."""
