"""Finding, checking and opening a GPU: a Strix Halo's, or one of NVIDIA's."""
