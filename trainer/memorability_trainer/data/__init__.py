"""Reads labeled datasets and converts them to training examples."""
