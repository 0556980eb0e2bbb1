-- Written for both SQLite and PostgreSQL. Times are microseconds since the Unix epoch.

CREATE TABLE fleet (
    ca_certificate TEXT NOT NULL,
    ca_private_key TEXT NOT NULL,
    hosts          TEXT NOT NULL,
    -- Part of every cursor, so that another feed's cursor is never taken for one of ours.
    feed_id        TEXT NOT NULL
);

-- A number is drawn inside the transaction that uses it. The row stays locked until the commit,
-- so numbers become visible in order and a reader who has seen n has missed nothing below it.
CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
INSERT INTO counters VALUES ('tasks', 0), ('events', 0);

CREATE TABLE operators (name TEXT PRIMARY KEY, role TEXT NOT NULL);

CREATE TABLE tokens (
    token_id   TEXT PRIMARY KEY,
    hash       BYTEA NOT NULL UNIQUE,
    uses_left  BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    labels     TEXT NOT NULL,
    replaces   TEXT NOT NULL,
    created_by TEXT NOT NULL
);

CREATE TABLE nodes (
    node_id       TEXT PRIMARY KEY,
    name          TEXT NOT NULL,
    identity      BYTEA NOT NULL,
    labels        TEXT NOT NULL,
    token_id      TEXT NOT NULL,
    standing      TEXT NOT NULL CHECK (standing IN ('member', 'revoked', 'removed')),
    enrolled_at   BIGINT NOT NULL,
    -- Set while the node is online.
    session_id    TEXT,
    since         BIGINT NOT NULL DEFAULT 0,
    agent_version TEXT NOT NULL DEFAULT '',
    task_types    TEXT NOT NULL DEFAULT '[]',
    gpus          BYTEA
);
CREATE UNIQUE INDEX nodes_by_name ON nodes (name) WHERE standing <> 'removed';

CREATE TABLE tasks (
    seq            BIGINT PRIMARY KEY,
    task_id        TEXT NOT NULL UNIQUE,
    node_id        TEXT NOT NULL,
    node_name      TEXT NOT NULL,
    task_type      TEXT NOT NULL,
    correlation_id TEXT NOT NULL,
    expires_at     BIGINT NOT NULL,
    submitted_by   TEXT NOT NULL,
    submitted_at   BIGINT NOT NULL,
    sent_at        BIGINT,
    finished_at    BIGINT,
    -- A finished task has either a signed result or these two.
    closed_error   TEXT,
    closed_message TEXT,
    cancel         BYTEA,
    result         BYTEA,
    task           BYTEA NOT NULL
);
CREATE INDEX tasks_unfinished ON tasks (node_id, seq) WHERE finished_at IS NULL;
CREATE INDEX tasks_unsent ON tasks (expires_at) WHERE finished_at IS NULL AND sent_at IS NULL;
CREATE INDEX tasks_by_node ON tasks (node_name, seq);

CREATE TABLE progress (
    task_id TEXT NOT NULL,
    -- The task's allowance used up to and with this line, which also orders the lines.
    spent   BIGINT NOT NULL,
    kind    BIGINT NOT NULL,
    line    BYTEA NOT NULL,
    PRIMARY KEY (task_id, spent)
);

CREATE TABLE events (
    seq     BIGINT PRIMARY KEY,
    at      BIGINT NOT NULL,
    kind    TEXT NOT NULL,
    node_id TEXT NOT NULL,
    actor   TEXT NOT NULL,
    task_id TEXT NOT NULL,
    -- Set for what a node reported: its own id for it, and the signed message.
    report_id TEXT,
    report    BYTEA
);
CREATE UNIQUE INDEX events_reported ON events (node_id, report_id) WHERE report_id IS NOT NULL;
