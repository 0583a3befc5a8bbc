"""What the five tasks' predictors share: the Python call, and the loop that writes predictions."""
