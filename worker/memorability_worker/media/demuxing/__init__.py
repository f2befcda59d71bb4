"""Opens containers and indexes their packets, without decoding them."""
