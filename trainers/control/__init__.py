"""What steers a run from outside the step: callbacks, ours and MindSpore's, and the search for a learning rate."""
