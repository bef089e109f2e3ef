"""One record for each attempt of a run, and the drift between attempts."""
