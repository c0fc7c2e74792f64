-- Dead letters. Their seven keys are adjacent in KEYS.

local function letters_at(at)
  return {
    order = key_at(at), evictable = key_at(at + 1), tasks = key_at(at + 2),
    facts = key_at(at + 3), raw = key_at(at + 4), counts = key_at(at + 5), groups = key_at(at + 6),
  }
end

local function tally(store, field, change)
  if call('HINCRBY', store.counts, field, change) <= 0 then call('HDEL', store.counts, field) end
end

local function delete_letter(store, id)
  local facts = call('HGET', store.facts, id)
  if not facts then return false end
  local bytes, time, task_id, group = string.match(facts, '^(%d+) (%S+) (%S*) (%S+)\n')
  call('HDEL', store.facts, id)
  call('HDEL', store.raw, id)
  call('ZREM', store.order, time .. id)
  call('ZREM', store.evictable, time .. id)
  call('ZREM', store.tasks, task_id .. ' ' .. id)
  call('ZREM', store.groups, group .. ' ' .. time .. id)
  tally(store, group, -1)
  tally(store, 'bytes', -bytes)
  spend(bytes / 16)
  return 1
end

function steps.delete_letter(at, id)
  return delete_letter(letters_at(at), id)
end

function steps.add_letter(at, id, time, task_id, group, ran_to_end, facts, raw)
  local store, bytes = letters_at(at), #facts + #raw
  delete_letter(store, id)
  call('HSET', store.facts, id, table.concat({bytes, time, task_id, group}, ' ') .. '\n' .. facts)
  call('HSET', store.raw, id, raw)
  call('ZADD', store.order, 0, time .. id)
  if ran_to_end == '1' then call('ZADD', store.evictable, 0, time .. id) end
  call('ZADD', store.tasks, 0, task_id .. ' ' .. id)
  call('ZADD', store.groups, 0, group .. ' ' .. time .. id)
  tally(store, group, 1)
  tally(store, 'bytes', bytes)
end

-- Evict until the store is within its limits. Return 1 if the budget ran out first.
function steps.bound_letters(at, max_age, max_count, max_bytes)
  local store = letters_at(at)
  local too_old = string.format('(%017.6f', math.max(now - max_age, 0))
  repeat
    local index = store.order
    local oldest = call('ZRANGEBYLEX', index, '-', too_old, 'LIMIT', 0, 1)[1]
    if not oldest and (call('ZCARD', index) > tonumber(max_count)
        or tonumber(call('HGET', store.counts, 'bytes') or 0) > tonumber(max_bytes)) then
      index = store.evictable
      oldest = call('ZRANGE', index, 0, 0)[1]
    end
    if not oldest then return 0 end
    if not delete_letter(store, string.sub(oldest, 18)) then
      call('ZREM', index, oldest) -- Redis has evicted its facts
      spend(0)
    end
  until budget < 1
  return 1
end
