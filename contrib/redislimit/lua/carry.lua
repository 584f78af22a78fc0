-- newOpener returns the functions that give each rule of a call its record.
--
-- A record that began when its key held others has a tail. Of the charges made before
-- s.since, it holds only those from s.first on, which were carried into it.
local function newOpener(stored, pairing, meters, logs)
  local min, max = math.min, math.max
  local bucket, opener = meters[TOKEN], {}

  local function wasNamed(rule, name)
    for at = 1, #rule.formerNames, #name do
      if rule.formerNames:sub(at, at + #name - 1) == name then return true end
    end
    return false
  end

  local function mayPair(s, rule) return pairing.namesAgree(s.shape, rule.shape) or wasNamed(rule, s.shape.name) end

  -- match returns the record, if any, that each rule pairs with, and whether all have one.
  function opener.match(state, rules)
    local same = 0
    while rules[same + 1] and state[same + 1] and state[same + 1].shape == rules[same + 1].shape do same = same + 1 end
    if same == #rules then return state, true end
    if not state[1] then return state, false end

    -- A bucket that the last writer of buckets left out belongs to a rule that was dropped.
    -- It is kept in case that comes back, and not for a rule of some other period.
    local latest = 0
    for _, s in ipairs(state) do
      if s.shape.isBucket then latest = max(latest, s.written) end
    end
    local match = pairing.pair(state, rules, function(s, rule)
      local dropped = s.shape.isBucket and s.written < latest
      return mayPair(s, rule) and not (dropped and pairing.distance(s.shape, rule.shape) > 0)
    end)
    for i in ipairs(rules) do
      if not match[i] then return match, false end
    end
    return match, true
  end

  -- copy gives s the state of a record that counts as it does.
  local function copy(s, from)
    if from.shape.algorithm == LOG then
      for i = logs.after(from, now - from.shape.length), from.b do
        logs.append(s, logs.entry(from, i).time, logs.entry(from, i).units)
      end
    else
      s.a, s.b, s.c, s.d = from.a, from.b, from.c, from.d
    end
    s.since, s.first, s.written = from.since, from.first, from.written
  end

  -- carry raises s to the units in use in a record of another shape, as if they were charged
  -- when this node's rules changed, or else at t. It returns whether there were any.
  local function carry(s, from, rule, t)
    local meter, old = rule.meter, meters[from.shape.algorithm]
    local at = min(max(from.written, s.written, rule.began or t), t)
    s.since, s.first = at, at
    if not pairing.keeps(from.shape, rule.shape) or meter.advance(s, at, rule) then return false end
    s.first = old.earliest(from, at)
    if from.since >= s.first then s.first = from.first end

    local units = old.used(from, at)
    if rule.cut > 0 and not from.shape.hasPlans then units = min(units, rule.cut) end
    units = units - meter.used(s, at)
    if units > 0 then meter.charge(s, at, units) end
    return units > 0
  end

  -- applyChange does to a bucket what this node's last SetRules would have done at the time,
  -- if the record has not been written since. It returns whether it did.
  local function applyChange(state, s, shape, rule)
    local change = rule.change
    if not change or shape == rule.shape or shape.hasPlans or s.written > change.at then return false end
    local refilled = change.c == 0 -- It was or became unlimited.
    if (refilled or rule.cut > 0) and bucket.cut(s, rule.cut, max(change.at, state.booked)) then state.epoch = state.epoch + 1 end
    if not refilled then bucket.follow(s, change, change.at, state.booked) end
    return true
  end

  -- interim returns the record that stood in for s, if this node has gone back to a shape
  -- or a name that it had left. Records are in the order of their last writes.
  local function interim(state, s, rule, paired)
    if s.written > max(rule.began or 0, rule.renamed or 0) then return nil end
    for _, other in ipairs(state) do
      if other == s then return nil end
      if not paired[other] and mayPair(other, rule) and pairing.distance(other.shape, rule.shape) then return other end
    end
  end

  -- open puts a record for each rule at the front of the state, in order, and returns the
  -- time of the call, which never runs backwards for a record. It also returns whether usage
  -- was carried over, which the caller should save so that it happens once.
  function opener.open(state, rules, match)
    local t = now
    if match == state and state[1] then -- The last writer had these very rules.
      for i = 1, #rules do t = max(t, state[i].written) end
      return t, false
    end

    local paired, lastWrite = {}, stored.lastWrite(state)
    for i in ipairs(rules) do
      if match[i] then t, paired[match[i]] = max(t, match[i].written), true end
    end

    local records, carried = {}, false
    for i, rule in ipairs(rules) do
      local from = match[i]
      local alike = from and pairing.countsAlike(from.shape, rule.shape)
      local s = alike and pairing.namesAgree(from.shape, rule.shape) and from or stored.record(state, rule.shape)
      if alike then
        if s ~= from then copy(s, from) end -- Nodes that have the old name still need theirs.
        carried = rule.shape.isBucket and applyChange(state, s, from.shape, rule) or carried
        from = interim(state, from, rule, paired)
      elseif not from and lastWrite > 0 then
        s.since = min(lastWrite + 1, t)
        s.first = s.since
      end
      if from then carried = carry(s, from, rule, t) or carried end
      -- Were s to lapse before its source, it would be given the same usage again.
      s.expires = max(s.expires, match[i] and match[i].expires or 0, from and from.expires or 0)
      s.shape, s.isOwn, records[i] = rule.shape, true, s
    end
    for _, s in ipairs(state) do
      if not s.isOwn then records[#records + 1] = s end
    end
    for i, s in ipairs(records) do state[i] = s end
    return t, carried
  end

  return opener
end
