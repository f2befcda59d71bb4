"""Trains bundles on labeled data and evaluates them. The entry point is `build.build_bundle`."""
