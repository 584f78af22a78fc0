-- The short path covers a Take under one bucket or window, on a key that is new
-- or holds only that rule's record. These describe the last rule set that it met.
local BUCKET, FIXED, SLIDING, NO_BLOCK = 1, 2, 3, '\1\0\0\0\0\0\0\0'
local fmod, lastSet, shape, name, capacity, span, rate, depth, depthPart = math.fmod

-- The arithmetic of each returns whether n units pass, and the three numbers to
-- report if not. If they do, it returns the record's expiry and numbers with them
-- charged. It returns nothing if the general path must decide.
local function bucket(t, n, expires, a, b, c, d)
  if a < t then a, b = t, 0 elseif c ~= span or d ~= rate then return end
  local ticks = b + n * span
  if ticks >= EXACT then return end
  local part = ticks % rate
  local level, whole = a - t, a - t + (ticks - part) / rate
  if whole > depth or whole == depth and part > depthPart then return false, level, b, 0 end
  if t + whole >= expires then
    -- If the key is in heavy use, extend its expiry by a further eighth of its
    -- refill time, so that the next few calls need not extend it again.
    expires = t + whole + 1 + (level > 8 * (whole - level) and (whole - whole % 8) / 8 or 0)
  end
  return true, whole, part, 0, expires, t + whole, part, span, rate
end

local function window(t, n, expires, a, b, c, d)
  if t >= a + span then
    local start = t - fmod(t, span)
    a, b, c = start, 0, shape == SLIDING and start == a + span and (b < d and b or d) or 0
  end
  local room = capacity - b - n
  if c > room then
    local weight = c * (a + span - t)
    if weight >= EXACT then return end
    if weight > room * span then return false, b, c, b < d and b or d end
  end
  b, d = b + n, a + (shape - 1) * span
  return true, b, c, b, d > expires and d or expires, a, b, c, capacity
end

local function store(key, value, had, expires)
  write('HSET', key, 's', value)
  if expires > had or ownClock == 1 then expire(key, had, expires) end
end

local general

-- run does one call on a key whose field s holds value. It returns the answer, and
-- whether a cost passed. A CHECK writes nothing. If one passes on the short path, its
-- answer is that of the take, and the rest of its results are for store.
local function run(key, value, op, set, n, x, y)
  if set ~= lastSet then
    lastSet, shape, name, capacity, span, rate, depth, depthPart = set, unpack('>Bxc14I7I7I7I7I7', sets, set)
  end
  if shape > 0 and n > 0 and y == 0 and (op == TAKE or op == CHECK) and (not value or #value == 64) then
    local header, own, had, t, a, b, c, d = NO_BLOCK, name, 0, 0, 0, 0, 0, 0
    if value then header, own, had, t, a, b, c, d = unpack('>c8c14I7I7I7I7I7I7', value) end
    if header == NO_BLOCK and own == name then
      if t < now then t = now end
      local passes, r1, r2, r3, expires
      passes, r1, r2, r3, expires, a, b, c, d = (shape == BUCKET and bucket or window)(t, n, had, a, b, c, d)
      if passes ~= nil then
        local reply = pack('>BI7I7I7I7I7', passes and CHARGED or UNCHARGED, t, 0, r1, r2, r3)
        if not passes then return reply, false end
        value = pack('>c8c14I7I7I7I7I7I7', NO_BLOCK, name, expires, t, a, b, c, d)
        if op == CHECK then return reply, true, value, had, expires end
        store(key, value, had, expires)
        return reply, true
      end
    end
  end
  general = general or newGeneral()
  return general(key, value, op == CHECK and PEEK or op, set, n, x, y)
end

local CALL, SIZE = '>BBI4I7I7I7', 27
local replies, i = {pack('>I7', now)}, 1

-- takeJointly charges the takes from i to last, or none of them. The x of each is
-- the cost to check, which includes any earlier ones on the same record.
local values, nexts, hads, expiries = {}, {}, {}, {}
local function takeJointly(last)
  local all = true
  for j = i, last do
    local _, _, set, _, x, again = unpack(CALL, calls, SIZE * (j - 1) + 1)
    values[j] = pcall('HGET', KEYS[j], 's')
    if all then replies[j + 1], all, nexts[j], hads[j], expiries[j] = run(KEYS[j], values[j], CHECK, set, x, 0, 0) end
    if again == 1 then nexts[j] = nil end
  end
  for j = i, last do
    if all and nexts[j] then
      store(KEYS[j], nexts[j], hads[j], expiries[j])
    else
      local _, _, set, n, x, again = unpack(CALL, calls, SIZE * (j - 1) + 1)
      if again == 1 and all then values[j] = pcall('HGET', KEYS[j], 's') end
      replies[j + 1] = run(KEYS[j], values[j], all and TAKE or PEEK, set, all and n or x, 0, 0)
    end
  end
end

while KEYS[i] do
  local op, more, set, n, x, y = unpack(CALL, calls, SIZE * (i - 1) + 1)
  if more == 0 then
    replies[i + 1] = run(KEYS[i], pcall('HGET', KEYS[i], 's'), op, set, n, x, y)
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
