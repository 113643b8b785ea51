"""The checks of `haloq doctor`."""
