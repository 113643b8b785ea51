"""One forward pass for each model family."""
