"""Networks that give features at several strides."""
