"""Files, archives and remote storage."""
