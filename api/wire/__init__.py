"""Requests, results and errors, as they pass between a submitter and a worker."""
