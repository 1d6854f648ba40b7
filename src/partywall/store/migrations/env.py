"""Alembic runs this, inside the transaction that partywall.store.database has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
