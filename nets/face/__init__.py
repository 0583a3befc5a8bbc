"""Face embedding networks."""
