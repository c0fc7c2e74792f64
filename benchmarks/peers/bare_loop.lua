-- Acknowledge the messages held under a token, then claim the next under a lease.
-- KEYS: the ready list, the sorted set of leases, the hash of held messages. ARGV: token, batch size.
local token = ARGV[1]
redis.call('ZREM', KEYS[2], token)
redis.call('HDEL', KEYS[3], token)
local messages = redis.call('RPOP', KEYS[1], ARGV[2])
if not messages then
    return {}
end
redis.call('ZADD', KEYS[2], redis.call('TIME')[1] + 30, token)
redis.call('HSET', KEYS[3], token, table.concat(messages, '\n'))
return messages
