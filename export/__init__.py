"""Compiles a model ahead of time to one shared library, which is both an external delegate and a C interface."""
