"""In-process scoring, feature extraction and training, without a service."""
