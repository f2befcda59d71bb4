"""Network definitions. Each takes channels-last uint8 frames or token ids, and returns a tuple of outputs."""
