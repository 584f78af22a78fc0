-- A log is a run of numbered entries, one hash field each, and a record: a is
-- the first entry stored, b the last, c the units ever charged, and d the last
-- entry that the refund tree knows of.
--
-- An entry holds the units charged before it, so the sum from any entry on is a
-- subtraction. Refunds to any entry but the last go into a Fenwick tree, whose
-- node i covers the entries from i to just before i + lowbit(i). Running totals
-- are modulo 2^52. Changes stay in memory until flush, so a call can try them out.
local function newLogs()
  local ENTRY, TRIM = '>I7I7I7I7', 64
  local logs = {}

  local function lowbit(i)
    local bit = 1
    while i % (2 * bit) == 0 do bit = 2 * bit end
    return bit
  end

  local function field(log, i) return pack('>I7I7', log.number, i) end

  local function entry(log, i)
    local e = log.entries[i]
    if not e then
      local time, before, units, refunds = unpack(ENTRY, call('HGET', log.key, field(log, i)))
      e = {time = time, before = before, units = units, refunds = refunds}
      log.entries[i] = e
    end
    return e
  end

  local function store(log, i, e) log.entries[i], log.changed[i] = e, e end

  -- open readies a record for the functions below.
  function logs.open(log, key) log.key, log.entries, log.changed = key, {}, {} end

  -- search returns the first entry from low on that passes a monotonic test, or
  -- the one after the last. It takes time logarithmic in the distance.
  local function search(log, low, test)
    local high, step = low, 1
    while high <= log.b and not test(high) do
      low, high, step = high + 1, high + step, 2 * step
    end
    high = math.min(high, log.b + 1)
    while low < high do
      local mid = math.floor((low + high) / 2)
      if test(mid) then high = mid else low = mid + 1 end
    end
    return low
  end

  -- sum returns the units in the entries from i on.
  function logs.sum(log, i)
    if i > log.b then return 0 end
    local sum = (log.c - entry(log, i).before) % EXACT
    while i <= log.d do
      sum = (sum - entry(log, i).refunds) % EXACT
      i = i + lowbit(i)
    end
    return sum
  end

  -- after returns the first entry later than a time.
  function logs.after(log, time)
    return search(log, log.a, function(i) return entry(log, i).time > time end)
  end

  -- leaving returns the first entry, from head on, such that the entries after it
  -- hold at most the given units.
  function logs.leaving(log, head, units)
    if units == 0 and entry(log, log.b).units > 0 then return log.b end
    return search(log, head, function(i) return logs.sum(log, i + 1) <= units end)
  end

  function logs.append(log, time, units)
    local e = log.b >= log.a and entry(log, log.b)
    if not e or e.time < time then
      e, log.b = {time = time, before = log.c, units = 0, refunds = 0}, log.b + 1
    end
    e.units, log.c = e.units + units, (log.c + units) % EXACT
    store(log, log.b, e)
  end

  function logs.refund(log, i, units)
    local e = entry(log, i)
    e.units = e.units - units
    if i == log.b then
      log.c = (log.c - units) % EXACT
      return store(log, i, e)
    end
    log.d = math.max(log.d, i)
    while i >= log.a do
      e = entry(log, i)
      e.refunds = (e.refunds + units) % EXACT
      store(log, i, e)
      i = i - lowbit(i)
    end
  end

  -- flush writes the changed entries, and deletes up to TRIM of those before head. That
  -- bounds the work of one call, and is more than a call adds, so trimming keeps up.
  function logs.flush(log, head)
    for i, e in pairs(log.changed) do
      write('HSET', log.key, field(log, i), pack(ENTRY, e.time, e.before, e.units, e.refunds))
    end
    local fields = {}
    for i = log.a, math.min(head, log.a + TRIM) - 1 do fields[#fields + 1] = field(log, i) end
    if fields[1] then write('HDEL', log.key, spread(fields)) end
    log.a = log.a + #fields
  end

  logs.entry = entry
  return logs
end
