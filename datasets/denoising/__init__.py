"""The data of the denoising task."""
