"""Decodes videos, images and audio, and collects the sampled frames."""
