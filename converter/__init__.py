"""Converts TensorFlow Lite operators to layers of the device-neutral graph, or reports why a node is unsupported."""
