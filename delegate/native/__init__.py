"""The delegate's native entry points, written in the kernel language, and the records that they read."""
