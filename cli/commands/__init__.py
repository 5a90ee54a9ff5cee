"""The subcommands of `neonlite`, one in each module."""
