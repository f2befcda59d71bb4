"""Evaluation metrics and their table formatting."""
