"""Keeps the documented name of the command that writes synthetic models."""
