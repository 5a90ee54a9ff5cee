"""The CPU backend: legalization, passes, the schedule, lowering and code generation."""
