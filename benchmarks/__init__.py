"""The speed benchmark: stepcell against PyTorch and against stock MindSpore."""
