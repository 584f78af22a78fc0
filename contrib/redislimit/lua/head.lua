-- The script is the files of this directory, joined in the order that script.go gives.
-- docs/internals/formats.md gives the stored layout, and wire.go the arguments and reply.
-- Times are Unix microseconds. Every stored number is an integer below 2^53.
local spread = unpack
local pack, unpack, call, pcall = struct.pack, struct.unpack, redis.call, redis.pcall

local TAKE, PEEK, USAGE, RESERVE, CHARGE, REFUND, CANCEL, BLOCK, RESET, EXPORT, RENEW, UNDO, CHECK =
  1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13
local WAITERS_PART, PACED, REPEATED = 1, 2, 4
local UNCHARGED, CHARGED, LATER_VERSION, FOREIGN, NO_MEMORY, NO_WINDOW, NEEDS_OLD, WRITTEN_SINCE, FORGOTTEN =
  0, 1, 2, 3, 4, 5, 6, 7, 8
local TOKEN, LEAKY, FIXED, SLIDING, LOG, CALENDAR, CONCURRENCY = 0, 1, 2, 3, 4, 5, 6
-- Where a call finds what layout 1 stored for its key.
local OLD_NOWHERE, OLD_IN_KEYS, OLD_ELSEWHERE, OLD_IN_DATA = 0, 1, 2, 3
local EXACT = 2^52
-- The capacity of an unlimited rule, and what a refund has for its bucket if no bucket was charged.
local UNLIMITED, NO_BUCKET_CHARGED = 2^55, 255
-- LINGER is the least time for which a key is kept only so that it can turn a late call away.
local LINGER = 600e6

local data, calls = ARGV[1], ARGV[2]
local sentAt, ownClock = unpack('>I7B', data)
local now = sentAt
if ownClock == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
  sentAt = math.min(sentAt, now)
end
-- If the calls have been held up, their client may have gone on without them. They then count as
-- written when they were sent, so that what it has done since still comes after them.
local heldUp = now - sentAt > 50000 and sentAt

-- write runs a command that writes. A server that is out of memory refuses a
-- script's writes only until one has run. So after a refusal none is tried, until
-- noMemory is cleared for the next call, and a call writes everything or nothing.
local noMemory = false
local function write(...)
  if noMemory then return end
  local result = pcall(...)
  if type(result) == 'table' then
    noMemory = result.err:find('OOM ', 1, true)
    if not noMemory then call(...) end -- to fail with the server's own error
  end
end

-- expire makes key live until time needed; had is the time it was last made to
-- live until. Expiry is rounded up to a whole second, so most calls on a busy key
-- need no expiry command.
local function expire(key, had, needed)
  if ownClock == 1 then
    local ms = math.ceil((needed - now) / 1000) + 1000
    if call('PTTL', key) < ms then write('PEXPIRE', key, string.format('%d', ms)) end
  else
    needed = needed - needed % 1000000
    if needed > had then write('PEXPIREAT', key, string.format('%d', needed / 1000 + 1000)) end
  end
end
