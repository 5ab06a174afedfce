"""Alembic runs this, in the transaction of `step`."""

from alembic import context

context.configure(context.config.attributes["connection"], version_table="spanguard_migrations")
context.run_migrations()
