"""The code that a warm start needs: programs, the driver, threads, memory, the cache, handles and the profiler."""
