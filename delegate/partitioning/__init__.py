"""Selects the nodes to claim, describes each partition, and gets its programs."""
