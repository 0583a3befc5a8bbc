"""A reader for each format of tensors. None of them executes anything in a file."""
