"""Plumbing that knows no task, and the contracts that tasks fulfil."""
