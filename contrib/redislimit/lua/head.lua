-- The script is head.lua, log.lua, meters.lua, general.lua and main.lua, joined.
-- docs/reference.md gives the stored layout, and wire.go the arguments and reply.
-- Times are Unix microseconds. Every number is an integer below 2^53.
local spread = unpack
local pack, unpack, call, pcall = struct.pack, struct.unpack, redis.call, redis.pcall

local VERSION, HEADER, RECORD = 1, '>BI7', '>Bc7c6I7I7I7I7I7I7'
local RULE, CALL = '>Bc7c6I7I7I7I7I7I7BBc0', '>BI7I7'
local TAKE, PEEK, CHARGE, REFUND, BLOCK, RESET = 1, 2, 3, 4, 5, 6
local UNCHARGED, CHARGED, LATER_VERSION, FOREIGN = 0, 1, 2, 3
local EXACT = 2^52

local now, ownClock, ruleCount, firstRule = unpack('>I7BB', ARGV[1])
if ownClock == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- expire makes key live until time needed; had is the time it was last made to
-- live until. Expiry is rounded up to a whole second, so most calls on a busy key
-- need no expiry command.
local function expire(key, had, needed)
  if ownClock == 1 then
    local ms = math.ceil((needed - now) / 1000) + 1000
    if call('PTTL', key) < ms then call('PEXPIRE', key, string.format('%d', ms)) end
  else
    needed = needed - needed % 1000000
    if needed > had then call('PEXPIREAT', key, string.format('%d', needed / 1000 + 1000)) end
  end
end
