-- Store a task's record and announce it, unless the task has succeeded or a newer run has written.
-- KEYS: the record, which is also the channel; the time of the newest run that wrote it
-- ARGV: payload; lifetime in ms or 0; this run's time or ""; "1" to note that time;
--       the SHA-1 of a stored record that the caller has found not to be a success, or ""
-- Returns 1 if stored, 0 if refused, or the stored record if only the caller can read its state.
local payload, lifetime, run = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local stored, newest_run = unpack(redis.call('MGET', KEYS[1], KEYS[2]))

if run and newest_run and run < tonumber(newest_run) then
  return 0
end
if stored then
  local state = string.match(string.sub(stored, 1, 64), '^{"status": "([^"]*)"')
  if state == 'SUCCESS' then
    return 0
  elseif not state and redis.sha1hex(stored) ~= ARGV[5] then
    return stored
  end
end

-- A full Redis lets a script use memory once it has written, and workers must go on draining it.
redis.pcall('HDEL', KEYS[2], '')

local function set(key, value)
  if lifetime > 0 then
    redis.call('SET', key, value, 'PX', ARGV[2])
  else
    redis.call('SET', key, value)
  end
end

set(KEYS[1], payload)
if ARGV[4] == '1' then
  set(KEYS[2], ARGV[3])
end
redis.call('PUBLISH', KEYS[1], payload)
return 1
