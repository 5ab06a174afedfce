"""Settings: one catalogue, read from flags, then variables, then a YAML file."""
