"""Cells that return named loss terms."""
