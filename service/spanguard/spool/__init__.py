"""The data folder: what is acknowledged and not yet delivered, and the point to restart from."""
