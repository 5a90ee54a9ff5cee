"""The operators: functions that each add a few device-neutral layers to a graph."""
