"""What a record is made of, without pydantic: markers, the field table, documents, and a capture."""
