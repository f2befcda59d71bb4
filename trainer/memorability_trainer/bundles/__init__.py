"""Writes a trained bundle with its model card and predictions."""
