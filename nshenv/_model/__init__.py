"""What every model builds on: the base class, field markers, the state of a capture, and paths."""
