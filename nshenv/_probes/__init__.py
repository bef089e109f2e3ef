"""What reads the machine. A probe returns plain values, and imports none of the record's models."""
