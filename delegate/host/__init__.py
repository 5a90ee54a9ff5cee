"""Access to the host interpreter: its C structs, its graph, and the private attributes of its Python classes."""
