"""Brings a store to `schema.VERSION`. Each version is the Alembic revision with that number."""

import logging

import sqlalchemy as sa

from spanguard.store import schema
from spanguard.store.migrations import from_version_1
from spanguard.store.session import Session

_log = logging.getLogger(__name__)


def step(session: Session) -> bool:
    """Do one transaction's worth, if anything is left. The caller keeps other replicas out."""
    version = 0
    # Every release reads the version under this name.
    if sa.inspect(session.connection).has_table("spanguard_head"):
        version = session.execute(sa.text("SELECT version FROM spanguard_head")).scalar_one()
    schema.refuse_newer(version)
    if version == 2 and from_version_1.move_rows(session):
        return True
    if version == schema.VERSION:
        return False
    # Alembic is slow to import, and most starts do not need it.
    from alembic import command, config

    if version:
        _log.info("upgrading the findings store; new findings wait in the spool meanwhile")
    settings = config.Config(attributes={"connection": session.connection})
    settings.set_main_option("script_location", "spanguard.store:migrations")
    command.upgrade(settings, "+1")
    session.execute(schema.state.update().values(version=max(version, 1) + 1))
    return True
