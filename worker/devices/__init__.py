"""Finding, checking and opening a Strix Halo GPU."""
