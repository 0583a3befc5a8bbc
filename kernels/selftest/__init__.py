"""Every kernel against NumPy. A compiler can get correct source wrong, so each new library takes this test once."""
