"""Files of weights: their formats, where they come from, what they hold, and how their tensors enter a network."""
