"""Memory that partitions use besides their tensors: the workspace, and copies of inputs and of constants."""
