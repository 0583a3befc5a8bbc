"""The formats of weights and checkpoints."""
