"""Commands that measure, check and diagnose, and synthetic models."""
