-- Turning ready messages into leases.

-- Return the id that an envelope seems to have, if it is not revoked. The slot checks the guess.
local function unrevoked_id(record)
  local _, colon = string.find(record, '"correlation_id":', 1, true)
  local id = colon and string.match(record, '^ ?"([%w_.:-]+)"', colon + 1)
  return id and not call('ZSCORE', REVOKED, id) and id or ''
end

-- Add to `records` until it has `wanted`. Return true if no more may follow.
local function take_ranked(key, highest_score, wanted, records)
  local members = call('ZRANGEBYSCORE', key, '-inf', highest_score, 'LIMIT', '0', wanted - #records)
  for _, member in ipairs(members) do
    local interrupted = not string.find(member, '^%d+ %S+ 0 ')
    if interrupted and #records > 0 then return true end
    call('ZREMRANGEBYRANK', key, '0', '0')
    records[#records + 1] = string.sub(member, 17)
    if interrupted then return true end
  end
  return #records == wanted
end

local function take_ready(at, wanted)
  local records = {}
  local has_ranked = call('EXISTS', KEYS[at + 1]) == 1
  if has_ranked and take_ranked(KEYS[at + 1], '(0', wanted, records) then return records end
  for list = 1, LISTS do
    local envelopes = call('RPOP', KEYS[at + 1 + list], wanted - #records)
    if envelopes then
      local plain = list .. ' 0 0 - 0 -\n'
      for i = 1, #envelopes do records[#records + 1] = plain .. envelopes[i] end
      if #records == wanted then return records end
    end
  end
  if has_ranked then take_ranked(KEYS[at + 1], '+inf', wanted, records) end
  return records
end

-- Return token, held value and revocation hint for each record, in one flat list.
local function lease(at, records, tokens)
  local line = label_at(at) .. ' ' .. clock[1] .. ' ' .. clock[2] .. ' -\n'
  local deadline = now + LEASE
  local nothing_revoked = call('EXISTS', REVOKED) == 0
  local held, deadlines, reply = {}, {}, {}
  for i = 1, #records do
    local token, value = tokens[i], line .. records[i]
    held[2 * i - 1], held[2 * i] = token, value
    deadlines[2 * i - 1], deadlines[2 * i] = deadline, token
    reply[3 * i - 2], reply[3 * i - 1] = token, value
    reply[3 * i] = nothing_revoked and '*' or unrevoked_id(value)
  end
  call('HSET', HELD, unpack(held))
  call('ZADD', KEYS[at], unpack(deadlines))
  return reply
end

-- Claim from the first queue that has work, of those whose keys lie from `first` to `last`.
local function claim(first, last, tokens)
  -- A request can come twice, or late: tokens that already hold something give that, and no more.
  local reply = {}
  for i, value in ipairs(call('HMGET', HELD, unpack(tokens))) do
    if value then reply[#reply + 1], reply[#reply + 2], reply[#reply + 3] = tokens[i], value, '' end
  end
  if #reply > 0 then return reply end
  for at = first, last, LISTS + 2 do
    if last - first < LISTS + 2 or call('EXISTS', unpack(KEYS, at + 1, at + 1 + LISTS)) > 0 then
      local records = take_ready(at, #tokens)
      if #records > 0 then return lease(at, records, tokens) end
    end
  end
  return reply
end
