"""The models of the record. Pickles name these modules, so a class stays in the one that it is in."""
