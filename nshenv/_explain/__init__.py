"""Finding out why runs differ: listing them, their code diff, and bisecting."""
