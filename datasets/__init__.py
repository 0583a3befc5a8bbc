"""Readers, transforms, targets and demo data, in NumPy."""
