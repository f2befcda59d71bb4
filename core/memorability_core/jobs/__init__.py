"""Jobs: recorded in the store, announced through Redis."""
