"""Evaluates and compares trained bundles."""
