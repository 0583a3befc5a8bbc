"""Models that work together, such as a detector before a pose network. A task gets the other model from here."""
