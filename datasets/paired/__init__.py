"""Sets of inputs and their targets, for editing and denoising."""
