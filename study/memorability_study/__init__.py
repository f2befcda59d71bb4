"""Memory game studies: generation of trial sequences, and computation of labels from trials."""
