"""The images of a request: their files, their frames, and their place in the prompt."""
