-- The hot path: acknowledge deliveries of one queue that need nothing else, and claim the next.
-- KEYS[3] is the leases of that queue. ARGV[3] counts the tokens to acknowledge; those to claim with follow.
-- The reply is the claim's, and then a 1 or 0 for each acknowledgement.

local last_ack = 3 + ARGV[3]
local acknowledged, finished = '', {}
for i = 4, last_ack do
  local still_held = call('ZREM', KEYS[3], ARGV[i]) == 1
  if still_held then finished[#finished + 1] = ARGV[i] end
  acknowledged = acknowledged .. (still_held and '1' or '0')
end
if #finished > 0 then call('HDEL', HELD, unpack(finished)) end

local reply = #ARGV > last_ack and claim(4, #KEYS, {unpack(ARGV, last_ack + 1)}) or {}
reply[#reply + 1] = acknowledged
return reply
