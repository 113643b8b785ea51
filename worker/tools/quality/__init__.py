"""`haloq score`: how likely a model finds the answers of a quality panel."""
