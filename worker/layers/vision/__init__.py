"""Image encoders, whose vectors take the place of token embeddings in a text model."""
