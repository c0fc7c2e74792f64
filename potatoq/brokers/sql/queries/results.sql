-- name: store_result
-- A success is final, QUEUED only fills a gap, and an older attempt never replaces what a newer one wrote.
INSERT INTO potatoq_results AS result (key, state, attempt, expires_at, payload)
SELECT :key, :state, CAST(:attempt AS DOUBLE PRECISION), :now + CAST(:expires_in AS DOUBLE PRECISION), :payload
WHERE :guard = '' OR EXISTS (SELECT 1 FROM potatoq_messages WHERE token = :guard)
ON CONFLICT (key) DO UPDATE SET
    state = excluded.state, attempt = coalesce(excluded.attempt, result.attempt),
    expires_at = excluded.expires_at, payload = excluded.payload
WHERE result.expires_at <= :now
OR result.state <> 'SUCCESS' AND excluded.state <> 'QUEUED' AND (excluded.attempt < result.attempt) IS NOT TRUE

-- name: read_results
SELECT key, payload FROM potatoq_results
WHERE key IN (SELECT value FROM each(:keys)) AND (expires_at IS NULL OR expires_at > :now)

-- name: delete_result
DELETE FROM potatoq_results WHERE key = :key
