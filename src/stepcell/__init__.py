"""stepcell."""
