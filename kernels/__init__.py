"""The optional CPU fast path."""
