"""The editing task."""
