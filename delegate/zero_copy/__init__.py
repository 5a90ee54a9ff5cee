"""Zero-copy inputs and outputs: the buffers that users import into an interpreter or a signature runner."""
