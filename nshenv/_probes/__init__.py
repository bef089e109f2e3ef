"""What reads the machine. A probe returns plain values, and knows no model."""
