"""Memory planning: the arena of intermediate tensors, and the storage of constants."""
