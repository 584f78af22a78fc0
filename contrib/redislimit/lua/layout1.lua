-- newLayout1 returns the functions that read what earlier releases stored. Nothing else in the
-- script knows that layout, and layout1.go is the client's half.
--
-- Its field s is a version byte, the end of the block, and 56-byte records, the latest first:
-- a kind, a digest of the rule, a digest of its name and shape (the family), when it lapses,
-- when it was written, and a, b, c and d as in layout 2. But a sliding window's d is the most
-- that weighs in the next, and a concurrency rule's is 2^52. A sliding log's a is the number of
-- a record of the kind ENTRIES, b is the first entry that counts, and c of that one's units do
-- not. Field r is the last turn promised.
local function newLayout1(stored, logs)
  local RECORD, NO_FAMILY = '>Bc7c6I7I7I7I7I7I7', '\0\0\0\0\0\0'
  local BUCKET, FIXED_OR_CALENDAR, SLIDING_OR_CONCURRENCY, SLIDING_LOG, ENTRIES = 1, 2, 3, 4, 5
  local min, max = math.min, math.max
  local layout1 = {}

  -- parse returns the records that have not lapsed, with the block, and when all will have.
  local function parse(value)
    local old = {block = unpack('>I7', value, 2)}
    old.lapses = old.block
    for at = 9, #value, 56 do
      local o = {text = value:sub(at, at + 55)}
      o.kind, o.id, o.family, o.expires, o.written, o.a, o.b, o.c, o.d = unpack(RECORD, value, at)
      if o.expires > now then old[#old + 1], old.lapses = o, max(old.lapses, o.expires) end
    end
    return old
  end

  -- entriesOf returns the time and units of each entry that a sliding log counts.
  local function entriesOf(key, old, o)
    local id, entries = pack('>I7', o.a), {}
    for _, log in ipairs(old) do
      if log.kind == ENTRIES and log.id == id then
        for i = max(log.a, o.b), log.b do
          local time, _, units = unpack('>I7I7I7', call('HGET', key, id .. pack('>I7', i)))
          entries[#entries + 1] = pack('>I7I7', time, max(units - (i == o.b and o.c or 0), 0))
        end
      end
    end
    return table.concat(entries)
  end

  -- export returns all that import needs of an old key, or '' if it holds nothing of use.
  function layout1.export(key)
    local value = pcall('HGET', key, 's')
    if type(value) ~= 'string' or value:byte() ~= 1 or #value % 56 ~= 8 then return '' end
    local old = parse(value)
    if old.lapses <= now then return '' end
    local booked = call('HGET', key, 'r')
    local parts = {pack('>I4', #value), value, booked and #booked == 7 and booked or pack('>I7', 0)}
    for _, o in ipairs(old) do
      if o.kind == SLIDING_LOG then
        local entries = entriesOf(key, old, o)
        parts[#parts + 1] = o.id .. pack('>I4', #entries) .. entries
      end
    end
    return table.concat(parts)
  end

  -- resembles reports whether a record could be a rule's, from before its numbers changed.
  local function resembles(o, rule)
    local algorithm, length = rule.shape.algorithm, rule.shape.length
    if o.family ~= NO_FAMILY and rule.shape.name ~= UNNAMED then return false end
    if o.kind == BUCKET then return rule.shape.isBucket end
    if o.kind == SLIDING_LOG then return algorithm == LOG and o.expires == o.written + length end
    if o.kind == SLIDING_OR_CONCURRENCY then
      return algorithm == (o.d == EXACT and CONCURRENCY or SLIDING) and o.expires == o.a + 2 * length
    end
    if o.kind ~= FIXED_OR_CALENDAR then return false end
    if o.c == 0 then return algorithm == FIXED and o.expires == o.a + length end
    return algorithm == CALENDAR and math.abs(o.c - o.a - length) < length / 10
  end

  -- findRead returns the record that a rule read, and the shape under which it did so.
  local function findRead(old, rule)
    for at = 2, #rule.layout1, 33 do
      local id, family, shape = unpack('>c7c6c20', rule.layout1, at)
      local found
      for _, o in ipairs(old) do
        if o.id == id or family ~= NO_FAMILY and o.family == family then
          found, o.isTaken = found or not o.isTaken and o, true
        end
      end
      if found then return found, stored.shape(shape) end
    end
  end

  -- findSimilar returns the latest record that resembles a rule, or the bucket nearest in rate.
  local function findSimilar(old, rule)
    local found, nearest
    for _, o in ipairs(old) do
      if not o.isTaken and resembles(o, rule) then
        local distance = o.kind == BUCKET and math.abs(math.log(o.c / o.d * rule.d / rule.c)) or 0
        if not found or distance < nearest then found, nearest = o, distance end
      end
    end
    if found then found.isTaken, found.isGuess = true, true end
    return found, rule.shape
  end

  local function convert(state, o, shape, entries)
    local s = stored.record(state, shape)
    s.expires, s.written = o.expires, o.written
    if o.kind == SLIDING_LOG then
      for at = 1, #entries, 14 do
        local time, units = unpack('>I7I7', entries, at)
        if time > now - shape.length then logs.append(s, time, units) end
        s.written = max(s.written, time)
      end
    else
      s.a, s.b, s.c, s.d = o.a, o.b, o.c, o.kind == BUCKET and o.d or 0
      if o.kind == SLIDING_OR_CONCURRENCY and now >= o.a + shape.length then s.b = min(o.b, o.d) end
    end
    return s
  end

  -- remove deletes what was taken from an old key, and returns whether the key has gone. What
  -- only resembled a rule stays, in case it is another limiter's after all.
  local function remove(key, old)
    local parts, isEmpty = {pack('>BI7', 1, old.block)}, true
    for _, o in ipairs(old) do
      if not o.isTaken or o.isGuess then parts[#parts + 1], isEmpty = o.text, isEmpty and o.kind == ENTRIES end
    end
    if isEmpty then write('UNLINK', key) else write('HSET', key, 's', table.concat(parts)) end
    return isEmpty
  end

  -- import adds to a state the old records of the rules that match has none for, and for a new
  -- key the block. It returns whether the state is to be saved. Key is the old key, if it is at
  -- hand. Under a prefix that other limiters shared, a rule takes only what it read before, and
  -- the old key stays as it is. The new one then outlives it, so that it is not read twice.
  function layout1.import(state, rules, match, exported, key)
    local value, booked, at = unpack('>I4c0I7', exported)
    local old, entries = parse(value), {}
    while at < #exported do
      local id, text, after = unpack('>c7I4c0', exported, at)
      entries[id], at = text, after
    end

    local isShared, found, shapes = rules[1].layout1:byte() == 1, {}, {}
    for i, rule in ipairs(rules) do found[i], shapes[i] = findRead(old, rule) end
    for i, rule in ipairs(rules) do
      if not found[i] and not isShared then found[i], shapes[i] = findSimilar(old, rule) end
    end
    local records = {}
    for i in ipairs(rules) do
      if found[i] and not match[i] then
        records[#records + 1] = convert(state, found[i], shapes[i], entries[found[i].id])
        if found[i].kind == BUCKET then state.booked = max(state.booked, booked) end
      end
    end
    for _, s in ipairs(records) do state[#state + 1] = s end

    local hasBlock = not state.exists and old.block > now
    if hasBlock then state.block = old.block end
    local isNews = records[1] ~= nil or hasBlock
    if isNews and key and not isShared and remove(key, old) then
      state.oldUntil = 0
    else
      state.oldUntil, state.kept = old.lapses, max(state.kept, old.lapses)
    end
    return isNews
  end

  return layout1
end
