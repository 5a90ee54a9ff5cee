"""The CPU kernels, and the functions that lower a layer to launches of them.

A kernel makes no performance decision. Its tile sizes, unroll limits and strategy arrive in a method from the schedule.
"""
