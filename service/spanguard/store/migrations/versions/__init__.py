"""One Alembic revision for each version of the store."""
