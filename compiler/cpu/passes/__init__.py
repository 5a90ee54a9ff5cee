"""The passes that depend on a CPU, and the CPU backend's pass table."""
