-- newGeneral returns the function that handles any call on any stored state. It
-- is called only when needed, so a batch that the short path in main.lua can
-- handle does not pay for creating these functions.
local function newGeneral()
  local SLIDING_LOG, LOG, MAX_RECORDS, UNNAMED = 4, 5, 128, '\0\0\0\0\0\0'
  local min, max = math.min, math.max
  local logs = newLogs()
  local meters = newMeters(logs)

  local bucket = meters[1]

  -- rulesAt returns the rule set that starts at an offset.
  local parsed = {}
  local function rulesAt(set)
    if parsed[set] then return parsed[set] end
    local rules, at = {}, set + 2
    for i = 1, sets:byte(set + 1) do
      local kind, id, family, capacity, span, rate, depth, depthPart, age, meter, leaky, restored, predecessors, after =
        unpack('>Bc7c6I7I7I7I7I7I7BBBBc0', sets, at)
      rules[i], at = {
        kind = kind, id = id, family = family, capacity = capacity, span = span, rate = rate, depth = depth, depthPart = depthPart,
        since = now - age, meter = meters[meter], leaky = leaky == 1, restored = restored == 1, predecessors = predecessors,
      }, after
      rules.leaky = rules.leaky or leaky == 1
    end
    parsed[set] = rules
    return rules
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
    if needed <= now and not mine[1] then return write('UNLINK', state.key) end
    write('HSET', state.key, 's', table.concat(parts))
    expire(state.key, state.kept, max(needed, now))
  end

  local function isPredecessor(rule, s) return s.kind == rule.kind and rule.predecessors:find(s.id, 1, true) end

  local function isFamily(rule, s) return rule.family ~= UNNAMED and s.family == rule.family end

  local function isRelated(rule, s) return isFamily(rule, s) or isPredecessor(rule, s) end

  -- booked returns the time of the key's last reservation, which is in field r.
  local function booked(state)
    if not state.booked then
      local value = state[1] and call('HGET', state.key, 'r')
      state.booked = value and #value == 7 and unpack('>I7', value) or 0
    end
    return state.booked
  end

  local function book(state, time)
    if time ~= booked(state) then write('HSET', state.key, 'r', pack('>I7', time)) end
  end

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

  -- open returns a rule's record. If another has been written since, by a rule of the
  -- same name or one that this rule replaced, the result is a copy of that one, which
  -- it also returns. A name has one usage, so saving drops its other records.
  local function open(state, rule)
    local own, from
    for _, s in ipairs(state) do
      if s.id == rule.id then
        own = s
      elseif isFamily(rule, s) then
        from, s.saved = from or not own and s, true
      elseif not from and not own and rule.restored and s.written <= rule.since and isPredecessor(rule, s) then
        from = s -- the rule was replaced and then restored, so its own record is stale
      end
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
    if from then s.copied, s.written, s.a, s.b, s.c, s.d = true, from.written, from.a, from.b, from.c, from.d end
    if own then
      own.saved = true
      -- Only an earlier release leaves two records of a name, and it may have cut the later one.
      if isFamily(rule, from) and not isPredecessor(rule, from) then rule.meter.merge(s, own, now) end
    end
    return s, from
  end

  local function reset(state, rules)
    if booked(state) > 0 then write('HDEL', state.key, 'r') end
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

  -- reserve charges the buckets for a turn no later than latest, which it returns. It
  -- also returns whether it did so. Other rules must have room now, and are charged
  -- only if the turn is now.
  local function reserve(state, rules, mine, t, n, latest)
    local turn, pace, after, ahead = t, 0, {}, max(booked(state) - t, 0)
    for i, rule in ipairs(rules) do
      local s = mine[i]
      if rule.meter == bucket then
        s = {copied = s.copied, a = s.a, b = s.b, c = s.c, d = s.d}
        bucket.adopt(rule, s, t, ahead)
        bucket.add(s, n)
        after[i], s.turn = s, bucket.turn(rule, s, n)
        if s.turn > turn then turn, pace = s.turn, s.c / s.d end
      elseif not rule.meter.fits(rule, s, t, n) then
        latest = -1
      end
    end
    if turn > latest or n == 0 then return turn, turn <= latest end
    for i, s in pairs(after) do
      -- The units count from the turn, unless a slower token bucket paces those that follow.
      if s.turn < turn and bucket.drains(s, n) < turn and (rules.leaky or s.c / s.d >= pace) then
        s.a, s.b = turn, 0
        bucket.add(s, n)
      end
      mine[i].a, mine[i].b, mine[i].c, mine[i].d = s.a, s.b, s.c, s.d
    end
    if turn > max(t, booked(state)) then book(state, turn) end
    return turn, true
  end

  -- cancel gives back the n units reserved for turn, less those that later calls
  -- have built on, and returns whether there were any.
  local function cancel(state, rules, mine, t, n, turn, before)
    local last, held, any = max(booked(state), turn), booked(state) >= turn, false
    for i, rule in ipairs(rules) do
      if rule.meter == bucket then
        last, held = max(last, bucket.turn(rule, mine[i], n)), held or bucket.drains(mine[i], n) >= turn
      end
    end
    if t > turn or not held or last > turn and (rules.leaky or rules[2]) then return false end
    for i, rule in ipairs(rules) do
      local s = mine[i]
      if rule.meter == bucket then
        local rounded = last > turn and s.c % s.d ~= 0 and 1 or 0
        any = bucket.refund(rule, s, t, n, nil, last - turn + rounded) or any
      end
    end
    if any and last > t then book(state, last > turn and last or min(before, booked(state))) end
    return any
  end

  local function applies(rule, op, only) return only == 0 or (rule.meter == bucket) == (op == REFUND) end

  local function ahead(state, rule, at) return rule.meter == bucket and max(booked(state) - at, 0) or 0 end

  -- decide does any call but a block or a reset. Unless only is 0, a take leaves the
  -- buckets alone, a refund the other rules, and a reservation everything.
  local function decide(state, rules, op, n, x, only)
    -- Time never runs backwards for a record.
    local mine, sources, t = {}, {}, now
    for i, rule in ipairs(rules) do
      local s, from = open(state, rule)
      if rule.kind == SLIDING_LOG then attachLog(state, s, s.written > 0 and s) end
      mine[i], sources[i], t = s, from, max(t, s.written, s.log and s.log.written or 0)
    end

    local passes = state.block <= now
    for i, rule in ipairs(rules) do
      local s, from, meter = mine[i], sources[i], rule.meter
      if from and isPredecessor(rule, from) and (from.written <= rule.since or not isFamily(rule, from)) then
        local at = max(from.written, rule.since)
        meter.carry(rule, s, at, ahead(state, rule, at))
      end
      if meter.advance(rule, s, t) then return pack('B', NO_WINDOW) end
      passes = passes and (op > PEEK or n == 0 or not applies(rule, op, only) or meter.fits(rule, s, t, n))
    end

    local writes, extra, turn = passes and op == TAKE and n > 0 or op == CHARGE or op == REFUND and state[1], ''
    if op == RESERVE then
      local before = booked(state)
      turn, passes = reserve(state, rules, mine, t, n, passes and only == 0 and (x > 0 and max(now + x, t) or t) or -1)
      writes, extra = passes and n > 0, pack('>I7I7', turn, before)
    elseif op == CANCEL then
      writes = cancel(state, rules, mine, t, n, x, only)
    end
    if writes then
      for i, rule in ipairs(rules) do
        local s, meter, units = mine[i], rule.meter, 0
        if op == REFUND then
          if applies(rule, op, only) then meter.refund(rule, s, t, n, x) end
        elseif op == RESERVE and meter ~= bucket and turn == t or op == CHARGE or op == TAKE and applies(rule, op, only) then
          units = min(n, 2 * rule.capacity)
        end
        s.written, s.expires = t, max(s.expires, meter.charge(rule, s, t, units, op == CHARGE and ahead(state, rule, t) or 0))
        -- An earlier release takes a bucket's rate from the record's identifier.
        if meter == bucket and sources[i] and (s.c ~= rule.span or s.d ~= rule.rate) then s.id = sources[i].id end
      end
      save(state, mine, now)
    end
    if op > RESERVE then return '\0' end
    local reply = pack('>BI7I7', (writes or passes and op == RESERVE) and CHARGED or UNCHARGED, t, state.block) .. extra
    for i, rule in ipairs(rules) do
      reply = reply .. rule.meter.report(rule, mine[i], t, writes and 0 or n)
    end
    return reply, passes
  end

  return function(key, value, op, set, n, x, y)
    if type(value) == 'table' then
      if not value.err:find('WRONGTYPE', 1, true) then error(value) end
      return pack('B', FOREIGN)
    elseif value and (value:byte() or 0) > VERSION then
      return pack('BB', LATER_VERSION, value:byte())
    end
    local state = (not value or value:byte() == VERSION and #value % 56 == 8) and load(key, value)
    if not state then return pack('B', FOREIGN) end
    if op == RESET then
      reset(state, rulesAt(set))
    elseif op == BLOCK then
      block(state, n)
    else
      return decide(state, rulesAt(set), op, n, x, y)
    end
    return '\0'
  end
end
