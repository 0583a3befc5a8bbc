"""Cells: backbones, heads and box geometry."""
