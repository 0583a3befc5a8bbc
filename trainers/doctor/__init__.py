"""`doctor`: proof that an installation trains correctly."""
