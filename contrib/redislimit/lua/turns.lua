-- newTurns returns the functions that make and cancel reservations.
--
-- A key's delayed reservations are numbered, and form a stack. Each gets a receipt, which says
-- how to undo it, and which its caller hands back to cancel. The last is undone in full. One
-- that others rest on gives back only what they cannot have used, and the rest of its receipt
-- waits in field t, to be undone when they have gone too.
local function newTurns(stored, pairing, bucket)
  local HEAD, CHARGED_TO, MAX_CANCELLED = '>I7I7I7I7I7I7', '>c20I7I7I7I7I7I7', 1024
  local max = math.max
  local turns = {}

  -- A receipt has when it was made, its turn, the last turn before it, its number or 0, the
  -- key's epoch, and the units of that last turn. For each bucket it has the stored rate in c
  -- and d, the amount charged in whole and part, and in a and b when the bucket would have been
  -- unused without it.
  local function packReceipt(r)
    local text = pack(HEAD, r.made, r.turn, r.before, r.number, r.epoch, r.unitsBefore)
    for _, e in ipairs(r) do text = text .. pack(CHARGED_TO, e.shape.text, e.a, e.b, e.c, e.d, e.whole, e.part) end
    return pack('>I2', #text) .. text
  end

  local function parseReceipt(text)
    local r, at = {}, nil
    r.made, r.turn, r.before, r.number, r.epoch, r.unitsBefore, at = unpack(HEAD, text)
    while at < #text do
      local shape, a, b, c, d, whole, part, after = unpack(CHARGED_TO, text, at)
      r[#r + 1], at = {shape = stored.shape(shape), a = a, b = b, c = c, d = d, whole = whole, part = part}, after
    end
    return r
  end

  -- next returns the first time, from t on, at which every bucket lets n units leave.
  function turns.next(state, rules, t, n)
    for i, rule in ipairs(rules) do
      if rule.isMeteredBucket then t = max(t, bucket.drains(state[i], rule.shape.algorithm == LEAKY and 0 or rule.capacity - n)) end
    end
    return t
  end

  -- reserve charges every bucket n units that count from the turn, and returns the receipt.
  function turns.reserve(state, rules, t, n, turn)
    local r = {made = t, turn = turn, before = state.booked, number = 0, epoch = state.epoch, unitsBefore = state.lastUnits}
    if turn > t then
      if turn >= state.booked then state.booked, state.lastUnits = turn, n end
      state.turns = state.turns + 1
      r.number = state.turns
    end
    for i, rule in ipairs(rules) do
      if rule.isMeteredBucket then
        local s = state[i]
        local rate = bucket.follow(s, rule, t, state.booked)
        local e = {shape = s.shape, a = s.a, b = s.b, c = s.c, d = s.d}
        if s.a < turn then s.a, s.b = turn, 0 end
        e.whole, e.part = bucket.charge(s, t, n, rate)
        r[#r + 1] = e
      end
    end
    return packReceipt(r)
  end

  -- charged returns the records that a receipt's buckets were charged to, by their place in it.
  local function charged(state, r)
    return pairing.pair(state, r, function(s, e)
      return s.shape.isBucket and s.since <= r.made and pairing.namesAgree(s.shape, e.shape)
    end)
  end

  -- undo takes back the last reservation. If a bucket has sped up since, its units were
  -- converted at this turn, and must now be converted at the one before.
  local function undo(state, r, t)
    for i, s in pairs(charged(state, r)) do
      local e, rate = r[i], {c = s.c, d = s.d}
      bucket.setRate(s, e, max(t, state.booked))
      if s.c == e.c and s.d == e.d then
        bucket.lower(s, t, e.whole, e.part)
        -- The gap up to the turn comes back too, apart from what has already gone by.
        if e.a < t then e.a, e.b = t, 0 end
        if e.a < r.turn then bucket.lower(s, t, bucket.minus(r.turn, 0, e.a, e.b, e.d)) end
        bucket.setRate(s, rate, max(t, r.before))
      end
    end
    state.booked, state.lastUnits, state.turns = r.before, r.unitsBefore, r.number - 1
  end

  -- spare gives back what no later turn or charge can rest on, and takes it off the receipt.
  local function spare(state, r, t)
    for i, s in pairs(charged(state, r)) do
      local e = r[i]
      local whole, part = bucket.stillCounting(s, e, e.whole, e.part, max(state.booked, t) - r.turn)
      if r.turn < state.booked then whole, part = bucket.unpromised(s, t, state, whole, part) end
      bucket.lower(s, t, whole, part)
      whole, part = bucket.convert(whole, part, s, e)
      e.whole, e.part = bucket.minus(e.whole, e.part, whole, part, e.d)
      if e.whole < 0 then e.whole, e.part = 0, 0 end
    end
  end

  -- readCancelled returns the waiting receipts whose turns have not passed, by number, and
  -- their numbers in the order of their cancelling.
  local function readCancelled(value, t)
    local receipts, order, at = {}, {}, 1
    while at < #value do
      local text, after = unpack('>I2c0', value, at)
      local _, turn, _, number = unpack(HEAD, text)
      if turn >= t then receipts[number], order[#order + 1] = value:sub(at, after - 1), number end
      at = after
    end
    return receipts, order
  end

  local function writeCancelled(key, receipts, order)
    local parts = {}
    for i = max(#order - MAX_CANCELLED, 0) + 1, #order do parts[#parts + 1] = receipts[order[i]] end
    if parts[1] then write('HSET', key, 't', table.concat(parts)) else write('HDEL', key, 't') end
  end

  -- cancel gives back a reservation, and returns whether the state is to be saved. One whose
  -- turn has passed counts as used, unless its caller knows it to be unused.
  function turns.cancel(state, t, text, isUnused)
    local r = parseReceipt(text)
    local isPending = r.number > 0 and t <= r.turn
    if r.epoch ~= state.epoch or t > r.turn and not isUnused then return false end
    if not isPending then
      spare(state, r, t)
      return true
    end
    if r.number > state.turns or r.turn > state.booked then return false end -- The server has lost it.

    local value = call('HGET', state.key, 't')
    local receipts, order = readCancelled(value or '', t)
    if r.number < state.turns then
      spare(state, r, t)
      receipts[r.number], order[#order + 1] = packReceipt(r), r.number
    else
      undo(state, r, t)
      while receipts[state.turns] do
        r, receipts[state.turns] = parseReceipt(receipts[state.turns]:sub(3)), nil
        undo(state, r, t)
      end
    end
    if value or order[1] then writeCancelled(state.key, receipts, order) end
    return true
  end

  return turns
end
