-- name: promote
UPDATE potatoq_messages SET state = 'ready' WHERE id IN (
    SELECT id FROM potatoq_messages WHERE state = 'delayed' AND queue = :queue AND due <= :now
    ORDER BY due LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: recover
UPDATE potatoq_messages
SET state = 'ready', token = NULL, gate = NULL, priority = :priority,
    interrupted_runs = interrupted_runs + 1, interruption = :cause
WHERE id IN (
    SELECT id FROM potatoq_messages
    WHERE token IS NOT NULL AND due <= :now AND queue IN (SELECT value FROM each(:queues))
    ORDER BY token LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING queue

-- name: prune_results
DELETE FROM potatoq_results WHERE key IN (
    SELECT key FROM potatoq_results WHERE expires_at <= :now ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_holds
DELETE FROM potatoq_holds WHERE key IN (
    SELECT key FROM potatoq_holds WHERE expires_at <= :now ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_revoked
DELETE FROM potatoq_revoked WHERE key IN (
    SELECT key FROM potatoq_revoked WHERE expires_at <= :now ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_gates
DELETE FROM potatoq_gates WHERE key IN (
    SELECT key FROM potatoq_gates WHERE opens_at IS NULL AND passed_at + spacing < :now - 3600
    LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_listeners
DELETE FROM potatoq_listeners WHERE id IN (
    SELECT id FROM potatoq_listeners WHERE expires_at <= :now LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_inbox
DELETE FROM potatoq_inbox WHERE id IN (
    SELECT id FROM potatoq_inbox WHERE listener NOT IN (SELECT id FROM potatoq_listeners)
    LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_consumers
-- A worker that is cut off keeps its broadcast queues for an hour.
DELETE FROM potatoq_consumers WHERE (name, queue) IN (
    SELECT name, queue FROM potatoq_consumers WHERE expires_at < :now - 3600 LIMIT :limit FOR UPDATE SKIP LOCKED
) RETURNING 1

-- name: prune_transient_queues
DELETE FROM potatoq_bindings WHERE transient AND queue NOT IN (SELECT queue FROM potatoq_consumers) RETURNING queue
