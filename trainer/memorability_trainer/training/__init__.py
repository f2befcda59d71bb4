"""Fits heads and their fusion, with cross-validation."""
