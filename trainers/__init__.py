"""The abstract trainer, its step and loop, and one subclass for each task."""
