-- newGeneral returns the function that handles any call on any stored state. It
-- is called only when needed, so a batch that the short path in main.lua can
-- handle does not pay for creating these functions.
local function newGeneral()
  local SLIDING_LOG, LOG, MAX_RECORDS, UNNAMED = 4, 5, 128, '\0\0\0\0\0\0'
  local min, max = math.min, math.max
  local logs = newLogs()
  local meters = newMeters(logs)

  local rules, at = {}, firstRule
  for i = 1, ruleCount do
    local kind, id, family, capacity, span, rate, depth, depthPart, age, restored, predecessors, after = unpack(RULE, ARGV[1], at)
    rules[i], at = {
      kind = kind, id = id, family = family, capacity = capacity, span = span, rate = rate, depth = depth,
      depthPart = depthPart, since = now - age, restored = restored == 1, predecessors = predecessors, meter = meters[kind],
    }, after
  end

  local function record(kind, id, family, expires, written, a, b, c, d)
    return {kind = kind, id = id, family = family, expires = expires, written = written, a = a, b = b, c = c, d = d}
  end

  -- load returns a key's records, most recently written first, and its block.
  local function load(key, value)
    local state = {key = key, block = 0, kept = 0}
    if not value then return state end
    state.block = select(2, unpack(HEADER, value))
    state.kept = state.block
    for from = 9, #value, 56 do
      local s = record(unpack(RECORD, value, from))
      if s.kind < 1 or s.kind > LOG then return nil end
      if s.kind == LOG then s.key, s.entries = key, {} end
      state[#state + 1], state.kept = s, max(state.kept, s.expires)
    end
    return state
  end

  -- save writes the records in mine, followed by the key's other records that
  -- expire after t.
  local function save(state, mine, t)
    local parts, needed = {pack(HEADER, VERSION, state.block)}, state.block
    local function put(s)
      s.saved, needed = true, max(needed, s.expires)
      parts[#parts + 1] = pack(RECORD, s.kind, s.id, s.family, s.expires, s.written, s.a, s.b, s.c, s.d)
    end
    for _, s in ipairs(mine) do
      put(s)
      if s.log and not s.log.saved then put(s.log) end
    end
    for _, s in ipairs(state) do
      if s.kind == LOG and not s.saved then
        if s.expires <= t then logs.trim(s, s.b + 1) end
        if s.expires > t or s.a <= s.b then put(s) end
      elseif not s.saved and s.expires > t and #parts <= MAX_RECORDS then
        put(s)
      end
    end
    if needed <= now and not mine[1] then return call('UNLINK', state.key) end
    call('HSET', state.key, 's', table.concat(parts))
    expire(state.key, state.kept, max(needed, now))
  end

  local function isPredecessor(rule, s) return s.kind == rule.kind and rule.predecessors:find(s.id, 1, true) end

  local function isRelated(rule, s) return rule.family ~= UNNAMED and s.family == rule.family or isPredecessor(rule, s) end

  local function findLog(state, number)
    local id = pack('>I7', number)
    for _, s in ipairs(state) do
      if s.kind == LOG and s.id == id and s.expires > 0 then return s end
    end
  end

  -- attachLog sets s.log to the log that the record from uses, or else to a new
  -- log.
  local function attachLog(state, s, from)
    s.log = from and findLog(state, from.a)
    if s.log then
      s.a, s.b, s.c = from.a, from.b, from.c
      return
    end
    if not state.lastLog then
      state.lastLog = 0
      for _, o in ipairs(state) do
        state.lastLog = max(state.lastLog, o.kind == LOG and unpack('>I7', o.id) or o.kind == SLIDING_LOG and o.a or 0)
      end
    end
    state.lastLog = state.lastLog + 1
    s.a, s.b, s.c = state.lastLog, 0, 0
    s.log = record(LOG, pack('>I7', s.a), UNNAMED, 0, 0, 1, 0, 0, 0)
    s.log.key, s.log.entries = state.key, {}
  end

  -- open returns a rule's record. If the record is new, it also returns the
  -- record to inherit usage from, if any: that of a rule it replaced, or of
  -- another rule with the same name.
  local function open(state, rule)
    local own, from
    for _, s in ipairs(state) do
      if s.id == rule.id then
        own = s
        break
      end
      -- If the rule was replaced and then restored, its own record is stale, and
      -- a predecessor's more recent record is used instead.
      if not from and rule.restored and s.written <= rule.since and isPredecessor(rule, s) then from = s end
    end
    if own and not from then return own end
    local s = record(rule.kind, rule.id, rule.family, 0, 0, 0, 0, 0, 0)
    for _, o in ipairs(state) do
      if o == own or isRelated(rule, o) then
        -- s expires no earlier than any related record. Otherwise it could expire
        -- first and inherit the same usage a second time.
        from, s.expires = from or o, max(s.expires, o.expires)
      end
    end
    if own then own.saved = true end
    return s, from
  end

  local function reset(state)
    for _, s in ipairs(state) do
      for _, rule in ipairs(rules) do
        if s.id == rule.id or isRelated(rule, s) then
          local log = s.kind == SLIDING_LOG and findLog(state, s.a)
          if log then log.expires = 0 end
          s.expires = 0
        end
      end
    end
    state.block = 0
    save(state, {}, 0)
  end

  local function block(state, d)
    local ends = d > 0 and max(state.block, min(now + d, 2 * EXACT - 1)) or 0
    if ends ~= state.block then
      state.block = ends
      save(state, {}, 0)
    end
  end

  local function decide(state, op, n, charged)
    -- Time never runs backwards for a record.
    local mine, sources, t = {}, {}, now
    for i, rule in ipairs(rules) do
      local s, from = open(state, rule)
      if rule.kind == SLIDING_LOG then attachLog(state, s, from or s.written > 0 and s) end
      mine[i], sources[i], t = s, from, max(t, (from or s).written, s.log and s.log.written or 0)
    end
    local passes = op == TAKE and n > 0 and state.block <= now
    for i, rule in ipairs(rules) do
      local s, from, meter = mine[i], sources[i], rule.meter
      if from then meter.carry(rule, s, from, max(from.written, rule.since)) end
      meter.advance(rule, s, t)
      passes = passes and meter.fits(rule, s, t, n)
    end
    if passes or op == CHARGE or op == REFUND and state[1] then
      for i, rule in ipairs(rules) do
        local s, units = mine[i], min(n, 2 * rule.capacity)
        if op == REFUND then
          rule.meter.refund(rule, s, t, units, charged)
          units = 0
        end
        s.written, s.expires = t, max(s.expires, rule.meter.charge(rule, s, t, units))
      end
      save(state, mine, now)
    end
    if op > PEEK then return '\0' end
    local reply = pack('>BI7I7', passes and CHARGED or UNCHARGED, t, state.block)
    for i, rule in ipairs(rules) do
      reply = reply .. pack('>I7I7I7', rule.meter.report(rule, mine[i], t, passes and 0 or n))
    end
    return reply
  end

  return function(key, value, op, n, charged)
    if type(value) == 'table' then
      if not value.err:find('WRONGTYPE', 1, true) then error(value) end
      return pack('B', FOREIGN)
    elseif value and (value:byte() or 0) > VERSION then
      return pack('BB', LATER_VERSION, value:byte())
    end
    local state = (not value or value:byte() == VERSION and #value % 56 == 8) and load(key, value)
    if not state then return pack('B', FOREIGN) end
    if op == RESET then
      reset(state)
    elseif op == BLOCK then
      block(state, n)
    else
      return decide(state, op, n, charged)
    end
    return '\0'
  end
end
