"""The face task."""
