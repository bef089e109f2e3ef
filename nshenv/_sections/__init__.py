"""The record: a model per topic, each above the readers that fill it."""
