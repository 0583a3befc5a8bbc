"""The YAML files and launch flags of the model-zoo scripts, as our settings. Each script has a table."""
