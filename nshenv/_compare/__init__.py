"""What differs between records, and whether an environment is the one expected."""
