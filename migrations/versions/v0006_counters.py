"""Caps the counters that one absurd answer of an attached server filled, to which nothing could be added any more."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_CAP = 2**53
_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def upgrade() -> None:
    for name, counters in (("batches", _TOKENS), ("usage", (*_TOKENS, "nanodollars"))):
        columns = [sa.column(counter, sa.BigInteger) for counter in counters]
        capped = {each.name: sa.case((each > _CAP, _CAP), (each < 0, 0), else_=each) for each in columns}
        out_of_range = sa.or_(*(~each.between(0, _CAP) for each in columns))
        op.execute(sa.table(name, *columns).update().where(out_of_range).values(capped))
