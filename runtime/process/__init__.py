"""Process-level services: fork and signal safety, native threads, libc, the memory map and resource limits."""
