"""Process supervision and diagnostics for a service on the local machine."""
