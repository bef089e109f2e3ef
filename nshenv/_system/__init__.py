"""The operating system and git, with no knowledge of records."""
