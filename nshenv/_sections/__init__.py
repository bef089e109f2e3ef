"""The record's sections. Pickles name their modules, so a class stays in the one that it is in.

A section's module takes all that it needs of pydantic from `base` or `record`; `table` says why.
"""
