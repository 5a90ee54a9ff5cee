"""Winograd's method for 3x3 convolutions (Lavin and Gray, 2016): fewer multiplications, between two transforms."""
