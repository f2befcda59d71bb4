"""HTTP clients for the memorability service."""
