"""Runs compilation outside the caller: in worker processes, and on a background thread."""
