"""Each published architecture against its reference implementation, on seeded weights."""
