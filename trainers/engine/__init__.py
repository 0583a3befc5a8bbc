"""What runs the hooks' objects: the verbs, the loop, resuming, validation, optimizers and schedules."""
