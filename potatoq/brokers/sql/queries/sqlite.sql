-- name: claim
-- Lease the first ready message of the first queue that has one, or give again what the token holds.
-- In a batch, a message with interrupted runs neither follows another nor is followed.
UPDATE potatoq_messages SET state = 'leased', token = :token, due = :now + :lease
WHERE id = coalesce(
    (SELECT id FROM potatoq_messages WHERE token = :token),
    (
        SELECT (
            SELECT id FROM potatoq_messages WHERE state = 'ready' AND queue = value
            ORDER BY priority DESC, place, id LIMIT 1
        ) AS head
        FROM each(:queues) WHERE head IS NOT NULL
    )
) AND (
    :previous = '' OR interrupted_runs = 0
    AND EXISTS (SELECT 1 FROM potatoq_messages WHERE token = :previous AND interrupted_runs = 0)
)
RETURNING queue, raw, :now, interrupted_runs, interruption, expedited, gate, CASE
    WHEN (SELECT max(expires_at) > :now FROM potatoq_revoked) IS NOT TRUE THEN '*'
    WHEN NOT EXISTS (SELECT 1 FROM potatoq_revoked WHERE key = task_id AND expires_at > :now) THEN task_id
END

-- name: has_schema
SELECT 1 FROM sqlite_master WHERE name = 'potatoq_schema'

-- name: lock_schema
-- BEGIN IMMEDIATE has locked it already.
SELECT 1

-- name: identity
SELECT file FROM pragma_database_list WHERE name = 'main'

-- name: data_version
SELECT data_version, total_changes() FROM pragma_data_version
