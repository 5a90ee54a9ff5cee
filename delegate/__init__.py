"""The TensorFlow Lite delegate: its options, partitioning, execution and report, and the interface to the host."""
