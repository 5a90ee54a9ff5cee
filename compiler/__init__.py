"""Turns a graph into a program: passes, the schedule, lowering, code generation and linking."""
