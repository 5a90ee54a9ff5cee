"""The schedule: every choice of how a graph runs on a CPU. Lowering and the kernels only carry those choices out."""
