"""The denoising task."""
