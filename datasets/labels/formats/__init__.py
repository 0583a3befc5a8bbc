"""A file for each label format. `stepcell.datasets.labels.reading.FORMATS` is their table."""
