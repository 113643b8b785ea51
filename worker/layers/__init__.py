"""The layers that model families are wired from, and the batch that passes through them."""
