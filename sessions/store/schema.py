"""The schema, as the steps that build it. A released step never changes: a new one is added after it."""

from collections.abc import Mapping, Sequence

from sessions.errors import Unusable
from sessions.store.backend import Connection

_VERSION_1 = (
    """CREATE TABLE service (
        tokenizer TEXT,
        captures TEXT,
        interruptions BIGINT NOT NULL DEFAULT 0,
        lost_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        clock DOUBLE PRECISION NOT NULL DEFAULT 0,
        ticked_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        version BIGINT NOT NULL DEFAULT 0,
        paused INTEGER NOT NULL DEFAULT 0,
        model_path TEXT,
        held TEXT,
        updater BIGINT
    )""",
    "INSERT INTO service DEFAULT VALUES",
    "CREATE TABLE processes (key BIGINT PRIMARY KEY, draining INTEGER NOT NULL DEFAULT 0)",
    """CREATE TABLE engines (
        id TEXT PRIMARY KEY,
        url TEXT NOT NULL UNIQUE,
        added_at DOUBLE PRECISION NOT NULL,
        flagged INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE sessions (
        key {serial},
        id TEXT COLLATE {bytewise} NOT NULL UNIQUE,
        state TEXT NOT NULL DEFAULT 'open',
        turn_count INTEGER NOT NULL DEFAULT 0,
        last_call TEXT,
        last_interruption BIGINT,
        unheard INTEGER NOT NULL DEFAULT 0,
        active_at DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        finished_at DOUBLE PRECISION,
        group_key BIGINT,
        idempotency_key TEXT,
        failure TEXT,
        outcome TEXT,
        settings TEXT
    )""",
    "CREATE INDEX sessions_by_group ON sessions (group_key) WHERE group_key IS NOT NULL",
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
    """CREATE TABLE queues (
        key {serial},
        name TEXT UNIQUE,
        deleted INTEGER NOT NULL DEFAULT 0,
        open BIGINT NOT NULL DEFAULT 0,
        ready BIGINT NOT NULL DEFAULT 0,
        arrivals BIGINT NOT NULL DEFAULT 0,
        trained BIGINT NOT NULL DEFAULT 0,
        cuts BIGINT NOT NULL DEFAULT 0,
        episodes BIGINT NOT NULL DEFAULT 0,
        dropped_failed BIGINT NOT NULL DEFAULT 0,
        dropped_all_solved BIGINT NOT NULL DEFAULT 0,
        dropped_all_zero BIGINT NOT NULL DEFAULT 0,
        dropped_all_equal BIGINT NOT NULL DEFAULT 0,
        dropped_stale BIGINT NOT NULL DEFAULT 0,
        dropped_truncated BIGINT NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX queues_to_free ON queues (key) WHERE deleted = 1",
    """CREATE TABLE census (
        key {serial},
        queue BIGINT NOT NULL,
        varied INTEGER NOT NULL,
        survivors INTEGER NOT NULL,
        all_truncated INTEGER NOT NULL,
        oldest_version BIGINT NOT NULL,
        common_reward DOUBLE PRECISION NOT NULL,
        count BIGINT NOT NULL,
        UNIQUE (queue, varied, survivors, all_truncated, oldest_version, common_reward)
    )""",
    """CREATE TABLE groups (
        key {serial},
        id TEXT NOT NULL UNIQUE,
        queue BIGINT NOT NULL,
        size INTEGER NOT NULL,
        open INTEGER NOT NULL,
        arrival BIGINT,
        varied INTEGER,
        survivors INTEGER,
        all_truncated INTEGER,
        oldest_version BIGINT,
        common_reward DOUBLE PRECISION,
        batch BIGINT,
        cause TEXT,
        created_at DOUBLE PRECISION NOT NULL,
        prompt_id TEXT,
        idempotency_key TEXT
    )""",
    "CREATE INDEX groups_by_arrival ON groups (queue, arrival)",
    "CREATE INDEX groups_waiting ON groups (queue, key) WHERE batch IS NULL AND arrival IS NOT NULL",
    "CREATE INDEX groups_by_batch ON groups (batch, key) WHERE batch IS NOT NULL",
    "CREATE UNIQUE INDEX groups_by_idempotency_key ON groups (idempotency_key) WHERE idempotency_key IS NOT NULL",
    # A group's settings are stored once for all its sessions, and apart from the rows that keep being rewritten.
    "CREATE TABLE rosters (group_key BIGINT PRIMARY KEY, settings TEXT NOT NULL, session_ids TEXT NOT NULL)",
    """CREATE TABLE rollouts (
        group_key BIGINT NOT NULL,
        session BIGINT NOT NULL,
        reward DOUBLE PRECISION NOT NULL,
        truncated INTEGER NOT NULL,
        length BIGINT NOT NULL,
        mask_capped BIGINT NOT NULL,
        oldest_version BIGINT NOT NULL,
        newest_version BIGINT NOT NULL,
        components TEXT,
        layout {blob} NOT NULL,
        PRIMARY KEY (group_key, session)
    )""",
    """CREATE TABLE batches (
        key {serial},
        name TEXT NOT NULL UNIQUE,
        queue BIGINT NOT NULL,
        version BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        last_group BIGINT NOT NULL,
        last_arrival BIGINT NOT NULL,
        settled INTEGER NOT NULL DEFAULT 0,
        acknowledged INTEGER NOT NULL DEFAULT 0,
        freed_to BIGINT,
        rules TEXT NOT NULL,
        metrics TEXT NOT NULL
    )""",
    "CREATE INDEX batches_by_queue ON batches (queue, key)",
    "CREATE INDEX batches_to_settle ON batches (queue) WHERE settled = 0",
    "CREATE INDEX batches_to_free ON batches (freed_to) WHERE freed_to IS NOT NULL",
    """CREATE TABLE evals (
        queue BIGINT PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        step BIGINT NOT NULL,
        expected BIGINT NOT NULL,
        max_reward DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        closed_with BIGINT,
        metrics TEXT
    )""",
    "CREATE TABLE orphans (session BIGINT PRIMARY KEY)",
    "CREATE TABLE receipts (id TEXT PRIMARY KEY, issued_at DOUBLE PRECISION NOT NULL, failure TEXT, outcome TEXT)",
    "CREATE INDEX receipts_by_age ON receipts (issued_at)",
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
