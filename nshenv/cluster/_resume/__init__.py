"""Finding the checkpoint to resume from. `nshenv resume` imports this alone, and so no pydantic."""
