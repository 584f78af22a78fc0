-- newGeneral returns the function that handles any call on any stored state. It is
-- called only for a batch that the short path in main.lua cannot handle.
local function newGeneral()
  local min, max = math.min, math.max
  local logs, bucket, pairing = newLogs(), newBucket(), newPairing()
  local meters, stored = newMeters(logs, bucket), newStored(logs)
  local opener = newOpener(stored, pairing, meters, logs)
  local turns, ids, layout1 -- made when first needed

  -- timeOf returns the time that wire.go sent as an age, or nil for none.
  local function timeOf(age) return age > 0 and now - (age - 1) or nil end

  -- rulesAt returns the rule set that starts at an offset. The rule's numbers are those of the
  -- plan that calls, and all else is its parent's.
  local parsed = {}
  local function rulesAt(set)
    if parsed[set] then return parsed[set] end
    local rules, at = {}, set + 2
    for i = 1, data:byte(set + 1) do
      local text, capacity, c, d, depth, depthPart, began, renamed, changed, changedC, changedD, cut, formerNames, old, after =
        unpack('>c20I7I7I7I7I7I7I7I7I7I7I7Bc0Bc0', data, at)
      local shape = stored.shape(text)
      rules[i], at = {
        shape = shape, meter = meters[shape.algorithm], capacity = capacity, c = c, d = d, depth = depth,
        -- An unlimited bucket leaves the key's level alone, and so is not metered.
        isMeteredBucket = shape.isBucket and capacity < UNLIMITED,
        edges = shape.algorithm == CALENDAR and {c, d, depth, depthPart},
        began = timeOf(began), renamed = timeOf(renamed),
        change = changed > 0 and {at = timeOf(changed), c = changedC, d = changedD}, cut = cut,
        formerNames = formerNames, layout1 = old,
      }, after
    end
    parsed[set] = rules
    return rules
  end

  -- rateFor returns the rate that a bucket's record is to take on. A limit of 0 has none of its own.
  local function rateFor(rule, s) return rule.capacity > 0 and rule or s end

  -- block extends the block to d after a time, or lifts it. If it is late, it gives way to a
  -- reset, and to the opposite call, that came after it.
  local function block(state, d, late)
    local at = late or now
    if late and (at < state.reset or at < state.blockedAt and (d == 0 or state.block == 0)) then return end
    state.block = d > 0 and max(state.block, min(at + d, 2 * EXACT - 1)) or 0
    state.blockedAt = max(state.blockedAt, late or sentAt)
    if d == 0 then state.kept = max(state.kept, now + LINGER) end
    stored.save(state, 0)
  end

  -- reset reports false, and does nothing, if it is late and the key has been written since.
  local function reset(state, rules, late)
    if late and late < max(stored.lastWrite(state), state.blockedAt, state.reset) then return false end
    local kept = now + LINGER
    for _, rule in ipairs(rules) do
      kept = max(kept, rule.edges and rule.edges[3] or now + 2 * (rule.shape.isBucket and rule.depth or rule.shape.length))
    end
    stored.reset(state, max(late or sentAt, state.reset), min(kept, 2 * EXACT - 1))
    return true
  end

  -- chargedAt returns when, as far as a rule's record goes, a charge was made. It returns nil
  -- if the record does not hold that charge.
  local function chargedAt(state, s, rule, charged, wasConcurrency)
    -- This is an estimate, by this node's clock, so a release must not depend on it.
    if charged > s.since and charged < (rule.began or 0) and not s.shape.isConcurrency then return nil end
    if charged < s.since then return charged >= s.first and s.since or nil end
    if charged == s.since and charged > 0 and wasConcurrency ~= s.shape.isConcurrency then
      for _, other in ipairs(state) do
        if other.shape.isConcurrency == wasConcurrency then return nil end
      end
    end
    return charged
  end

  -- releaseElsewhere frees units in the records of other holds. While nodes of two holds run
  -- together, those that were out when the second began are in both records.
  local function releaseElsewhere(state, t, n, charged)
    local own = state[1]
    for i = 2, #state do
      local s = state[i]
      local later = s.since > own.since and s or own
      if s.shape.isConcurrency and pairing.namesAgree(s.shape, own.shape) and charged >= later.first and charged < later.since then
        meters[CONCURRENCY].refund(s, t, n, max(charged, s.since))
      end
    end
  end

  -- refund gives back n units of a charge. The details say which rule's level the charge's
  -- Decision has, and what that was. For other buckets the capacity stands in, but turns must
  -- not rest on a guess. What a fallback admitted has been backdated.
  local function refund(state, rules, t, n, charged, details, late)
    local concurrent, backdated, tolerance, described, units, time, life = unpack('>BBI7BI7I7I7', data, details)
    if (late or backdated == 1) and charged < state.reset then return end
    for i, rule in ipairs(rules) do
      local s = state[i]
      local at = chargedAt(state, s, rule, charged, concurrent == 1)
      if at and rule.shape.isBucket then
        local elapsed = max(max(t, state.booked) - at, 0)
        if not rule.isMeteredBucket or described == NO_BUCKET_CHARGED then
          -- There is nothing to give back.
        elseif rule.capacity == 0 then
          bucket.refund(s, t, n, state, s, elapsed, muldiv(n, s.c, s.d))
        elseif i == described then
          bucket.refund(s, t, n, state, rule, elapsed, bucket.left(rule, units, time, life, elapsed))
        else
          bucket.refund(s, t, n, state, rule, elapsed, bucket.left(rule, rule.capacity, 0, 0, elapsed))
        end
      elseif at then
        rule.meter.refund(s, t, n, at, at == charged and tolerance or 0, backdated == 1)
      end
    end
    if rules[1].shape.isConcurrency then releaseElsewhere(state, t, n, charged) end
  end

  -- charge adds n units to the rules, or to those that are not buckets. A bucket gets at most
  -- two capacities, or mostIfShut if its limit is 0.
  local function charge(state, rules, t, n, withBuckets, mostIfShut)
    for i, rule in ipairs(rules) do
      if not rule.shape.isBucket then
        rule.meter.charge(state[i], t, n)
      elseif withBuckets and rule.isMeteredBucket then
        local s, most = state[i], rule.capacity > 0 and 2 * rule.capacity or mostIfShut
        bucket.charge(s, t, min(n, most), bucket.follow(s, rateFor(rule, s), t, state.booked))
      end
    end
  end

  -- reachBack lets a record that began beside others refund a charge that is given to it from before then.
  local function reachBack(s, at)
    if at >= s.first then return end
    if s.since == s.first then s.since = at end
    s.first = at
  end

  -- backdate charges what still counts of some earlier charges, and returns whether anything did.
  -- The details have the time of the buckets' levels, those levels, and the charges.
  local function backdate(state, rules, t, details)
    local levelsAt, count, levels = unpack('>I7I2', data, details)
    local total, changed = 0, false
    for j = 1, count do
      local at, n = unpack('>I7I7', data, levels + 7 * #rules + 14 * (j - 1))
      if at >= state.reset then
        total = min(total + n, EXACT)
        for i, rule in ipairs(rules) do
          reachBack(state[i], at)
          changed = not rule.shape.isBucket and rule.meter.backdate(state[i], t, n, min(at, t)) or changed
        end
      end
    end
    for i, rule in ipairs(rules) do
      local level = rule.isMeteredBucket and min(total, (unpack('>I7', data, levels + 7 * (i - 1))))
      local rate = rateFor(rule, state[i])
      local n = level and level - muldiv(max(t - levelsAt, 0), rate.d, rate.c) or 0
      if n > 0 then
        bucket.charge(state[i], t, n, bucket.follow(state[i], rate, t, state.booked))
        changed = true
      end
    end
    return changed
  end

  -- undo takes back the take or renewal that came just before an id, if it was made. A renewal's
  -- units return to the time that they had.
  local function undo(state, rules, t, n, from, id)
    local s, meter = state[1], rules[1].meter
    if id.last ~= id.number - 1 then return end
    meter.refund(s, t, n, id.time)
    if from > 0 then meter.backdate(s, t, n, from) end
  end

  local function fits(state, rules, t, n, withBuckets)
    for i, rule in ipairs(rules) do
      local applies = rule.capacity < UNLIMITED and (withBuckets or not rule.shape.isBucket)
      if n > 0 and applies and rule.meter.used(state[i], t) + n > rule.capacity then return false end
    end
    return state.block <= now
  end

  local function hasDrained(state, rules, t)
    for i, rule in ipairs(rules) do
      if rule.shape.algorithm == LEAKY and rule.isMeteredBucket and bucket.drains(state[i], 0) > t then return false end
    end
    return true
  end

  -- reserve takes a turn that is at most longest away. Rules other than buckets must have room
  -- now, and are charged only if the turn is now. It returns whether it did, and its reply.
  local function reserve(state, rules, t, n, longest)
    local turn = turns.next(state, rules, t, n)
    local passes = turn <= max(now + longest, t) and fits(state, rules, t, n, false)
    if not passes or n == 0 then return passes, pack('>I7I2', turn, 0) end
    if turn == t then charge(state, rules, t, n, false) end
    return true, pack('>I7', turn) .. turns.reserve(state, rules, t, n, turn)
  end

  -- A late call counts as written when it was made, so that it stops no later reset.
  local function save(state, rules, t, late)
    local written = late and max(late, stored.lastWrite(state)) or t
    for i, rule in ipairs(rules) do
      local s = state[i]
      s.written, s.expires = written, max(s.expires, rule.meter.lapses(s, t))
      -- By then, no charge from before the record began can be refunded.
      if t > s.since + (rule.shape.isBucket and rule.depth or 2 * rule.shape.length) then s.since, s.first = 0, 0 end
    end
    stored.save(state, #rules)
  end

  -- decide does any call but a block or a reset; wire.go says what n, x and y are. A CHECK is a
  -- take that charges nothing. It returns the answer, and whether the cost passed.
  local function decide(state, rules, match, op, n, x, y, id)
    local t, carried = opener.open(state, rules, match)
    local looks, late = op == PEEK or op == USAGE, id and id.at
    local changed = carried and not looks
    for i, rule in ipairs(rules) do
      if rule.meter.advance(state[i], t, rule) then return pack('B', NO_WINDOW) end
      if rule.isMeteredBucket and not looks and op ~= REFUND and op ~= CANCEL and not late then
        changed = bucket.speedUp(state[i], rateFor(rule, state[i]), t, state.booked) or changed
      end
    end
    if op == RESERVE or op == CANCEL then turns = turns or newTurns(stored, pairing, bucket) end

    local passes, charged, extra, needed = false, false, '', op <= RESERVE and n or 0
    if op == CHARGE and y > 0 then
      changed = backdate(state, rules, t, y) or changed
    elseif op == CHARGE then
      charge(state, rules, t, n, true, x)
      changed = true
    elseif op == REFUND then
      refund(state, rules, t, n, x, y, late)
      changed = changed or state.exists
    elseif op == RENEW then
      refund(state, rules, t, n, x, y)
      charge(state, rules, t, n, false)
      changed = true
    elseif op == UNDO then
      undo(state, rules, t, n, x, id)
      changed = true
    elseif op == CANCEL then
      changed = state.exists and turns.cancel(state, t, unpack('>I2c0', data, y), x == 1) or changed
    elseif op == RESERVE then
      charged, extra = reserve(state, rules, t, n, x)
    elseif op == USAGE then
      extra = pack('>I7', state.booked)
    else
      needed = n + x
      passes = fits(state, rules, t, needed, y ~= WAITERS_PART) and (y ~= PACED or hasDrained(state, rules, t))
      charged = passes and op == TAKE and n > 0
      if charged then charge(state, rules, t, n, y ~= WAITERS_PART) end
    end

    local reply = pack('>BI7I7', charged and CHARGED or UNCHARGED, t, state.block) .. extra
    for i, rule in ipairs(rules) do reply = reply .. rule.meter.report(state[i], t, charged and 0 or needed, rule) end
    if changed or charged and n > 0 then
      save(state, rules, t, not carried and (late or heldUp))
      if id and state.exists and (charged or op ~= TAKE) then ids.save(state.key, id, t) end
    end
    return reply, passes
  end

  return function(key, value, op, set, n, x, y, oldPlace, oldAt, idAt)
    if op == EXPORT then
      layout1 = layout1 or newLayout1(stored, logs)
      local exported = layout1.export(key)
      return pack('>BI4', UNCHARGED, #exported) .. exported
    end
    local state, refusal = stored.load(key, value)
    if not state then return refusal end
    local rules = rulesAt(set)
    local match, isComplete = opener.match(state, rules)

    if oldPlace ~= OLD_NOWHERE and not isComplete and (not value or state.oldUntil > now) then
      if oldPlace == OLD_ELSEWHERE then return pack('B', NEEDS_OLD) end
      layout1 = layout1 or newLayout1(stored, logs)
      local oldKey = oldPlace == OLD_IN_KEYS and KEYS[oldAt]
      local exported = oldKey and layout1.export(oldKey) or unpack('>I4c0', data, oldAt)
      if exported ~= '' and layout1.import(state, rules, match, exported, oldKey) then
        -- The old key may be gone, so this is saved whatever becomes of the call.
        stored.save(state, 0)
        state = stored.load(key, call('HGET', key, 's'))
        match = opener.match(state, rules)
      end
    end

    local id
    if idAt > 0 then
      ids = ids or newIds()
      id = ids.load(key, idAt)
      if id.isUnknown then return pack('B', FORGOTTEN) end
      if id.last >= id.number then
        return (op == BLOCK or op == RESET) and '\0' or decide(state, rules, match, PEEK, 0, 0, 0)
      end
      if id.isRepeat then state.kept = max(state.kept, now + LINGER) end -- The first copy may yet come.
    end

    if op == BLOCK then
      block(state, n, id.at)
    elseif op ~= RESET then
      return decide(state, rules, match, op, n, x, y, id)
    elseif not reset(state, rules, id.at) then
      return pack('B', WRITTEN_SINCE)
    end
    if state.exists then ids.save(key, id, now) end
    return '\0'
  end
end
