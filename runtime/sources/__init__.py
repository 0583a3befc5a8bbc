"""What users bring along: dict samples, padded batches, streams, and MindSpore's pipelines and metrics."""
