"""The data of the detection task."""
