"""Code generation for CPUs: LLVM IR to object code, the linker, and ELF shared libraries."""
