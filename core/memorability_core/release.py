"""The release version, equal to that in pyproject.toml. A source checkout has no package metadata."""

VERSION = "0.3.0"
