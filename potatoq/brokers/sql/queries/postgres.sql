-- name: turn
SELECT * FROM potatoq_turn(:acknowledged, :queues, :tokens, :lease)

-- name: notify
SELECT pg_notify(:channel, '')

-- name: session_facts
SELECT pg_backend_pid(), current_setting('default_transaction_isolation'), CAST(current_setting('server_version_num') AS integer)

-- name: has_schema
SELECT 1 FROM pg_class WHERE relname = 'potatoq_schema' AND pg_table_is_visible(oid)

-- name: lock_schema
SELECT 1 FROM pg_advisory_xact_lock(hashtext('potatoq_schema'))

-- name: identity
SELECT concat_ws(
    ' ', current_database(), date_part('epoch', pg_postmaster_start_time()), CAST(to_regclass('potatoq_messages') AS oid)
)

-- name: begin
BEGIN ISOLATION LEVEL READ COMMITTED

-- name: limit_idling
-- A frozen client must not keep its locks.
SET LOCAL idle_in_transaction_session_timeout = '10s'

-- name: limit_lock_waits
-- A session that waits for a lock does not notice that its client has left. Each retry would take
-- one more of the server's connections, and all of them would take effect once the lock is free.
SELECT set_config('lock_timeout', :milliseconds, false) WHERE current_setting('lock_timeout') = '0'

-- name: prefer_indexes
-- A backlog comes and goes faster than statistics follow, and without them the planner would read all of it.
SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true), set_config('jit', 'off', true)

-- name: commit
COMMIT

-- name: durability_settings
SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes') AND setting = 'off'

-- name: autovacuum
SELECT current_setting('autovacuum')

-- name: bounded_depth
-- Each is in the order of its index, or the planner might pass over all other queues' messages to fill the limit.
SELECT
    (
        SELECT count(*) FROM (
            SELECT FROM potatoq_messages WHERE state = 'ready' AND queue = :queue ORDER BY priority DESC LIMIT :ready
        ) AS ready
    ),
    (SELECT count(*) FROM potatoq_messages WHERE token IS NOT NULL AND queue = :queue),
    (
        SELECT count(*) FROM (
            SELECT FROM potatoq_messages WHERE state = 'delayed' AND queue = :queue ORDER BY due LIMIT :delayed
        ) AS delayed
    ),
    (
        SELECT count(*) FROM (
            SELECT FROM potatoq_messages WHERE state = 'throttled' AND queue = :queue
            AND gate IN (SELECT gate FROM potatoq_gate_queues WHERE queue = :queue) LIMIT :throttled
        ) AS throttled
    )

-- name: estimate_depth
SELECT potatoq_estimate(:queue, :state)

-- name: count_letters
SELECT queue, task, reason, error_type, CAST(sum(letters) AS bigint) FROM potatoq_letter_counts
GROUP BY queue, task, reason, error_type HAVING sum(letters) > 0
