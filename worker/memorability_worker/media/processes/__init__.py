"""Runs decoding in child processes, with a timeout."""
