"""What makes an answer checkable: a quote from its source, a confidence, and flags."""
