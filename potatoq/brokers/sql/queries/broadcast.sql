-- name: listen
INSERT INTO potatoq_listeners (id, address, expires_at) VALUES (:listener, :address, :now + :seconds)
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at

-- name: stop_listening
DELETE FROM potatoq_listeners WHERE id = :listener

-- name: broadcast
INSERT INTO potatoq_inbox (listener, key, raw)
SELECT id, :key, :raw FROM potatoq_listeners WHERE address = :address AND expires_at > :now

-- name: has_mail
SELECT 1 FROM potatoq_inbox WHERE listener = :listener ORDER BY id LIMIT 1

-- name: take_mail
DELETE FROM potatoq_inbox
WHERE id IN (SELECT id FROM potatoq_inbox WHERE listener = :listener ORDER BY id LIMIT :limit)
RETURNING id, key, raw
