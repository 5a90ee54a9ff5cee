"""The searches that `neonlite tune` runs, for speed and for precision."""
