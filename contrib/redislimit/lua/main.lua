-- The short path covers a Take under one bucket, window or calendar rule, on a key that is
-- new or holds only that rule's record. These describe the last rule set that it met.
local fmod, lastSet, isShort, algorithm, head, capacity, span, rate, depth, depthPart = math.fmod

-- The arithmetic of each returns whether n units pass, and the two numbers to
-- report. If they do, it returns the record's expiry and numbers with them
-- charged. It returns nothing if the general path must decide.
local function bucket(t, n, expires, a, b, c, d)
  if a < t then a, b = t, 0 elseif c ~= span or d ~= rate then return end
  local ticks = b + n * span
  if ticks >= EXACT then return end
  local part = ticks % rate
  local level, whole = a - t, a - t + (ticks - part) / rate
  if whole > depth or whole == depth and part > depthPart then return false, level, b end
  if t + whole >= expires then
    -- If the key is in heavy use, extend its expiry by a further eighth of its
    -- refill time, so that the next few calls need not extend it again.
    expires = t + whole + 1 + (level > 8 * (whole - level) and (whole - whole % 8) / 8 or 0)
  end
  return true, whole, part, expires, t + whole, part, span, rate
end

local function window(t, n, expires, a, b, c)
  if algorithm == CALENDAR then
    -- The client's present window is from rate to depth.
    if t >= c then
      if t < rate or t >= depth then return end
      a, b, c = rate, 0, depth
    end
    if b + n > capacity then return false, b, c - t end
    return true, b + n, c - t, c > expires and c or expires, a, b + n, c, 0
  end
  if t >= a + span then
    local start = t - fmod(t, span)
    a, b, c = start, 0, algorithm == SLIDING and start == a + span and b or 0
  end
  local room = capacity - b - n
  if c > room then
    local weight = c * (a + span - t)
    if weight >= EXACT then return end
    if weight > room * span then return false, b, c end
  end
  local lapses = a + (algorithm == SLIDING and 2 or 1) * span
  return true, b + n, c, lapses > expires and lapses or expires, a, b + n, c, 0
end

local function store(key, value, had, expires)
  write('HSET', key, 's', value)
  if expires > had or ownClock == 1 then expire(key, had, expires) end
end

local general

-- run does one call on a key. It returns the answer, and whether a cost passed. A CHECK
-- charges nothing. If one passes on the short path, its answer is that of the take, and
-- the rest of its results are for store.
local function run(key, op, set, n, x, y, oldPlace, oldAt, idAt)
  if set ~= lastSet then
    lastSet, isShort, head, capacity, span, rate, depth, depthPart = set, unpack('>Bxc20I7I7I7I7I7', data, set)
    algorithm, head = head:byte() % 64, '\2\1' .. head
  end
  local value = pcall('HGET', key, 's')
  if not value and oldPlace == OLD_IN_KEYS and not pcall('HGET', KEYS[oldAt], 's') then oldPlace = OLD_NOWHERE end

  if isShort == 1 and n > 0 and y == 0 and (op == TAKE or op == CHECK) then
    local own, had, t, a, b, c, d, block, kept, trailer = head, 0, 0, 0, 0, 0, 0, 0, 0, ''
    if not value then
      own = oldPlace == OLD_NOWHERE and head
    elseif #value == 64 then
      own, had, t, a, b, c, d = unpack('>c22I7I7I7I7I7I7', value)
    elseif #value == 127 then
      own, had, t, a, b, c, d, block, kept = unpack('>c22I7I7I7I7I7I7I7xxxxxxxI7', value)
      trailer = value:sub(65)
    else
      own = false
    end
    if own == head and block <= now then
      local written = heldUp and math.max(t, heldUp)
      if t < now then t = now end
      local meter, passes, r1, r2, expires = algorithm <= LEAKY and bucket or window, true
      if x > 0 then passes, r1, r2 = meter(t, n + x, had, a, b, c, d) end
      if passes then passes, r1, r2, expires, a, b, c, d = meter(t, n, had, a, b, c, d) end
      if passes ~= nil then
        local reply = pack('>BI7I7I7I7I7', passes and CHARGED or UNCHARGED, t, 0, r1, r2, 0)
        if not passes then return reply, false end
        value = pack('>c22I7I7I7I7I7I7c0', head, expires, written or t, a, b, c, d, trailer)
        if kept > had then had = kept end
        if op == CHECK then return reply, true, value, had, expires end
        -- This is store written out, for a write that replaces the field and keeps the expiry.
        if expires > had or ownClock == 1 or pcall('HSET', key, 's', value) ~= 0 then store(key, value, had, expires) end
        return reply, true
      end
    end
  end
  general = general or loadGeneral()
  return general(key, value, op, set, n, x, y, oldPlace, oldAt, idAt)
end

local CALL, SIZE = '>BBI4I7I7I7BI4I4', 36
local replies, i = {pack('>I7', now)}, 1

-- takeJointly charges the takes from i to last, or none of them. The x of each
-- includes the units of any earlier ones on the same record.
local values, hads, expiries = {}, {}, {}
local function takeJointly(last)
  local all, repeats = true, false
  for j = i, last do
    local _, _, set, n, x, y, oldPlace, oldAt = unpack(CALL, calls, SIZE * (j - 1) + 1)
    local passes
    replies[j + 1], passes, values[j], hads[j], expiries[j] = run(KEYS[j], CHECK, set, n, x, y % REPEATED, oldPlace, oldAt, 0)
    all, repeats = all and passes, repeats or y >= REPEATED
  end
  for j = i, last do
    if all and values[j] and not repeats then
      store(KEYS[j], values[j], hads[j], expiries[j])
    elseif all or values[j] then
      local _, _, set, n, x, _, oldPlace, oldAt, idAt = unpack(CALL, calls, SIZE * (j - 1) + 1)
      -- The check has found whatever layout 1 holds, or has asked for it.
      if oldPlace == OLD_ELSEWHERE then oldPlace = OLD_NOWHERE end
      replies[j + 1] = run(KEYS[j], all and TAKE or PEEK, set, n, all and 0 or x, 0, oldPlace, oldAt, idAt)
    end
  end
end

while i * SIZE <= #calls do
  local op, more, set, n, x, y, oldPlace, oldAt, idAt = unpack(CALL, calls, SIZE * (i - 1) + 1)
  if more == 0 then
    replies[i + 1] = run(KEYS[i], op, set, n, x, y, oldPlace, oldAt, idAt)
  else
    takeJointly(i + more)
  end
  if noMemory then
    for j = i, i + more do replies[j + 1] = pack('B', NO_MEMORY) end
    noMemory = false
  end
  i = i + more + 1
end
return table.concat(replies)
