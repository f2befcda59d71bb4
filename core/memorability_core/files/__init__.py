"""Readers and writers of user files: media directories, tables, captions and feature arrays."""
