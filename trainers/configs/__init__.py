"""Settings and presets. Free of MindSpore and NumPy, so that `--help` is instant."""
