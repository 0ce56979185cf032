"""The schema, as the steps that build it. A released step never changes: a new one is added after it."""

from collections.abc import Mapping, Sequence

from sessions.errors import Unusable
from sessions.store.backend import Connection

_VERSION_1 = (
    """CREATE TABLE service (
        tokenizer TEXT,
        captures TEXT,
        starts BIGINT NOT NULL DEFAULT 0,
        clock DOUBLE PRECISION NOT NULL DEFAULT 0,
        ticked_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        version BIGINT NOT NULL DEFAULT 0,
        paused INTEGER NOT NULL DEFAULT 0,
        model_path TEXT,
        held TEXT
    )""",
    "INSERT INTO service DEFAULT VALUES",
    """CREATE TABLE engines (
        id TEXT PRIMARY KEY,
        url TEXT NOT NULL UNIQUE,
        added_at DOUBLE PRECISION NOT NULL,
        flagged INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE sessions (
        key {serial},
        id TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL DEFAULT 'open',
        turn_count INTEGER NOT NULL DEFAULT 0,
        last_call TEXT,
        last_start BIGINT,
        active_at DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        finished_at DOUBLE PRECISION,
        idempotency_key TEXT,
        failure TEXT,
        outcome TEXT,
        settings TEXT NOT NULL
    )""",
    "CREATE INDEX sessions_by_state ON sessions (state, key)",
    "CREATE UNIQUE INDEX sessions_by_idempotency_key ON sessions (idempotency_key) WHERE idempotency_key IS NOT NULL",
    # SQLite reaches a column by walking through those before it, so they stand in the order of how often they are read.
    """CREATE TABLE turns (
        session BIGINT NOT NULL,
        number INTEGER NOT NULL,
        parent INTEGER,
        context_size INTEGER NOT NULL,
        sampled_size INTEGER NOT NULL,
        temperature DOUBLE PRECISION NOT NULL,
        truncated INTEGER NOT NULL,
        oldest_version BIGINT NOT NULL,
        newest_version BIGINT NOT NULL,
        mask_total BIGINT NOT NULL,
        mask_capped INTEGER NOT NULL,
        captures TEXT,
        versions {blob},
        logprobs {blob} NOT NULL,
        tokens {blob} NOT NULL,
        mask_sizes {blob},
        exchange {blob} NOT NULL,
        mask_ids {blob},
        routed_experts {blob},
        indexer_topk {blob},
        PRIMARY KEY (session, number)
    )""",
)

MIGRATIONS: Sequence[Sequence[str]] = (_VERSION_1,)


def migrate(db: Connection, types: Mapping[str, str], migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
    (current,) = db.execute("SELECT COALESCE(MAX(version), 0) FROM migrations").fetchone()
    if current > len(migrations):
        raise Unusable(
            f"it has schema version {current}, and this release knows only up to {len(migrations)}. "
            "Upgrade rollout-router."
        )
    for version, statements in enumerate(migrations[current:], current + 1):
        for statement in statements:
            db.execute(statement.format_map(types))
        db.execute("INSERT INTO migrations VALUES (?)", (version,))
