"""Converts decoded frames to the RGB arrays that extractors take."""
