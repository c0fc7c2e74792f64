-- name: schema_version
SELECT version FROM potatoq_schema
