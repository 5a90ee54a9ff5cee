"""The run-time state of claimed partitions: plans, fallbacks, variables and instrumentation."""
