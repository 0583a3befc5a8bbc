"""The data of the editing task."""
