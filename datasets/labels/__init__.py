"""Box and keypoint labels: the table that they are read into, and what the formats share."""
