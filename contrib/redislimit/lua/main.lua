-- Handle each call of the batch in turn. The short path covers a Take when the
-- only rule is a bucket, and the key is new or holds only that bucket's record.
local kind, id, family, _, span, rate, depth, depthPart = unpack('>Bc7c6I7I7I7I7I7', ARGV[1], firstRule)
local start = ruleCount == 1 and kind == 1 and '\1\0\0\0\0\0\0\0\1' .. id .. family
local replies, calls, general = {pack('>I7', now)}, ARGV[2], nil

for i = 1, #KEYS do
  local key = KEYS[i]
  local op, n, charged = unpack(CALL, calls, 15 * i - 14)
  local value = pcall('HGET', key, 's')
  local short, expires, t, whole, part = start and op == TAKE and n > 0 and n * span + rate < EXACT, 0, 0, 0, 0
  if short and value then
    short = #value == 64
    if short then
      short, expires, t, whole, part = unpack('>c22I7I7I7I7', value)
      short = short == start
    end
  end
  if short then
    if t < now then t = now end
    if whole < t then whole, part = 0, 0 else whole = whole - t end
    local ticks = part + n * span
    local nextPart = ticks % rate
    local nextWhole = whole + (ticks - nextPart) / rate
    if nextWhole < depth or nextWhole == depth and nextPart <= depthPart then
      local needed = t + nextWhole + 1
      if needed <= expires then
        needed = expires
      elseif whole > 8 * (nextWhole - whole) then
        -- The key is in heavy use. Extend its expiry by a further eighth of its
        -- refill time, so that the next few calls need not extend it again.
        needed = needed + (nextWhole - nextWhole % 8) / 8
      end
      call('HSET', key, 's', pack('>c22I7I7I7I7I7I7', start, needed, t, t + nextWhole, nextPart, span, rate))
      if needed > expires or ownClock == 1 then expire(key, expires, needed) end
      replies[i + 1] = pack('>BI7I7I7I7I7', CHARGED, t, 0, nextWhole, nextPart, 0)
    else
      replies[i + 1] = pack('>BI7I7I7I7I7', UNCHARGED, t, 0, whole, part, 0)
    end
  else
    general = general or newGeneral()
    replies[i + 1] = general(key, value, op, n, charged)
  end
end
return table.concat(replies)
