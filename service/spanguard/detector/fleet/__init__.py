"""A replica's part in a fleet, without the database."""
