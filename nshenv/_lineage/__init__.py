"""Where a file came from: the runs that led to it, and whether they are still current."""
