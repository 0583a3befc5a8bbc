"""The device, the ranks, their launch, and signals."""
