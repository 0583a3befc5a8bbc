"""Finding out what is wrong: `check`, the black box, `replay` and `compare`."""
