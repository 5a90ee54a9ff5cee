"""Dense layers with int8 activations and constant 4-bit or 2-bit weights, such as those of language models."""
