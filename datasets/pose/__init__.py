"""The data of the pose task."""
