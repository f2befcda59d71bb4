"""Locates, downloads and verifies pretrained weights."""
