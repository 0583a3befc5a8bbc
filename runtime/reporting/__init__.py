"""Listeners: the terminal, logs, curves and the profiler."""
