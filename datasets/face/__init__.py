"""The data of the face task."""
