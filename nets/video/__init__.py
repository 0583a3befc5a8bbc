"""Networks that take several frames."""
