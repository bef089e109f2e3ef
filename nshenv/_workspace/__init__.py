"""Rebuilding a recorded run in a folder, and what rests on that: restore, rerun, pack and the code diff."""
