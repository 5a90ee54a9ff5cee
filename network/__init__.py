"""The graph API: builds, validates and runs a network with no model file."""
