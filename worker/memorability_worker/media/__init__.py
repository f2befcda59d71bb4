"""Reads and writes video, image and audio files. Nothing here imports torch."""
