-- name: now
SELECT :now

-- name: read_records
SELECT key, value FROM potatoq_records WHERE space = :space

-- name: write_record
INSERT INTO potatoq_records (space, key, value) VALUES (:space, :key, :value)
ON CONFLICT (space, key) DO UPDATE SET value = excluded.value

-- name: delete_record
DELETE FROM potatoq_records WHERE space = :space AND key = :key

-- name: create_record
INSERT INTO potatoq_records (space, key, value) VALUES (:space, :key, :value) ON CONFLICT DO NOTHING RETURNING 1

-- name: replace_record
UPDATE potatoq_records SET value = :value WHERE space = :space AND key = :key AND value = :expected RETURNING 1

-- name: remove_record
DELETE FROM potatoq_records WHERE space = :space AND key = :key AND value = :expected RETURNING 1

-- name: lacks_record
SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM potatoq_records WHERE space = :space AND key = :key)

-- name: lead
INSERT INTO potatoq_holds AS hold (key, owner, expires_at) VALUES (:key, :owner, :now + :seconds)
ON CONFLICT (key) DO UPDATE SET owner = excluded.owner, expires_at = excluded.expires_at
WHERE hold.owner = excluded.owner OR hold.expires_at <= :now
RETURNING 1

-- name: resign
DELETE FROM potatoq_holds WHERE key = :key AND owner = :owner

-- name: leader
SELECT owner FROM potatoq_holds WHERE key = :key AND expires_at > :now

-- name: revoke
INSERT INTO potatoq_revoked AS revoked (key, expires_at) SELECT value, :now + :seconds FROM each(:keys) WHERE TRUE
ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at WHERE revoked.expires_at < excluded.expires_at

-- name: unrevoke
DELETE FROM potatoq_revoked WHERE key IN (SELECT value FROM each(:keys))

-- name: any_revoked
SELECT 1 FROM potatoq_revoked WHERE key IN (SELECT value FROM each(:keys)) AND expires_at > :now LIMIT 1

-- name: revoked
SELECT key FROM potatoq_revoked WHERE expires_at > :now ORDER BY expires_at DESC LIMIT :limit

-- name: write_due
INSERT INTO potatoq_timetables (name, key, due) VALUES (:name, :key, :due)
ON CONFLICT (name, key) DO UPDATE SET due = excluded.due

-- name: delete_due
DELETE FROM potatoq_timetables WHERE name = :name AND key = :key

-- name: read_due
SELECT key, due FROM potatoq_timetables WHERE name = :name AND due > :after ORDER BY due LIMIT :limit

-- name: count_due
SELECT count(*) FROM potatoq_timetables WHERE name = :name AND due > :after
