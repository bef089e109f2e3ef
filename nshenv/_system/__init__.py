"""The operating system: child processes, files and text. Nothing here knows of records or git."""
