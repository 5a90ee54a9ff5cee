"""The pass runner and the device-neutral passes. A pass is a function from graph to graph."""
