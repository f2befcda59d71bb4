"""Writes excerpts, study clips, remuxed copies and edit lists."""
