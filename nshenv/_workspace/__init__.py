"""Getting a run back: its code, its packages, or both."""
