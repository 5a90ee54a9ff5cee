"""The device-neutral layer graph: tensors, expressions, layers, symbolic sizes, the builder and a verifier."""
