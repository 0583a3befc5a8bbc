"""Box and keypoint labels: a file for each format."""
