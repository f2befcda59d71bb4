"""Detects shot boundaries and splits a video into timeline windows."""
