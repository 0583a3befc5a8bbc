"""Heat-map networks."""
