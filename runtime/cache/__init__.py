"""The on-disk cache of generated code, packed weights and partitioning results."""
