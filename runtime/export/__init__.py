"""Writing networks for deployment."""
