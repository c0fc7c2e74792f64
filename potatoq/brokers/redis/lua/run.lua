-- Run a plan. Each step in ARGV is its name, the number of its arguments, the span that it guards,
-- and the arguments. A step that returns false, or true as a second value, has that span skipped.
-- The reply pairs the position of each step that returned something with what it returned.

-- A full Redis refuses a script's first write if that takes memory, and allows all writes after one
-- that does not. So this harmless one lets workers finish and recover tasks, and publishers omit it.
if ARGV[3] == '1' then call('HDEL', HELD, '') end

local replies, position = {}, 4
while position <= #ARGV do
  local last = position + 2 + ARGV[position + 1]
  local reply, refused = steps[ARGV[position]](unpack(ARGV, position + 3, last))
  if reply then replies[#replies + 1], replies[#replies + 2] = position, reply end
  position = last + 1 + ((refused or reply == false) and ARGV[position + 2] or 0)
end
if #contested > 0 then replies[#replies + 1], replies[#replies + 2] = 0, contested end
return replies
