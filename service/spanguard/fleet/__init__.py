"""Joins traces across replicas that share a PostgreSQL store."""
