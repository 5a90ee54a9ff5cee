"""The kernel language, the targets and the kernels. Only `targets` names an instruction."""
