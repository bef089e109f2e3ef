"""Finding which of the differences between a good run and a bad one is the cause."""
