"""Networks from images to images, for denoising and editing."""
