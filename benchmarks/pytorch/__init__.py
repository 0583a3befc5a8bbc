"""Each task's network and loss in plain PyTorch."""
