-- muldiv returns the quotient and remainder of a * b / c, for c up to 2^52.
local function muldiv(a, b, c)
  if a * b < EXACT then
    local m = a * b % c
    return (a * b - m) / c, m
  end
  if a > b then a, b = b, a end
  local q, m, bm = 0, 0, math.fmod(b, c)
  local bq = (b - bm) / c
  while a > 0 do
    if a % 2 == 1 then
      a, q, m = a - 1, q + bq, m + bm
      if m >= c then q, m = q + 1, m - c end
    end
    a, bq, bm = a / 2, 2 * bq, 2 * bm
    if bm >= c then bq, bm = bq + 1, bm - c end
  end
  return q, m
end

-- newBucket returns the meter of token and leaky buckets; meters.lua says what a meter is.
--
-- A record is unused at a + b/d microseconds, and its stored rate is a unit in c/d
-- microseconds. A rule has its rate in fields of the same names. An amount is the time
-- that some units take to refill, as whole microseconds and a part of d.
local function newBucket()
  local min, max, fmod = math.min, math.max, math.fmod
  local MAX_LEVEL = EXACT / 2 -- 71 years
  local bucket = {}

  -- muladd is muldiv for (a * b + x) / c.
  local function muladd(a, b, x, c)
    local q, m = muldiv(a, b, c)
    local rest = fmod(m + x, c)
    return q + (m + x - rest) / c, rest
  end

  local function isSameRate(x, y) return x.c == y.c and x.d == y.d end

  local function isFaster(x, y)
    if isSameRate(x, y) then return false end
    local whole, rest = muldiv(x.d, y.c, x.c)
    return whole > y.d or whole == y.d and rest > 0
  end

  local function isLess(whole, part, thanWhole, thanPart) return whole < thanWhole or whole == thanWhole and part < thanPart end

  local function lesser(whole, part, otherWhole, otherPart)
    if isLess(whole, part, otherWhole, otherPart) then return whole, part end
    return otherWhole, otherPart
  end

  local function minus(whole, part, lessWhole, lessPart, d)
    if part < lessPart then return whole - lessWhole - 1, part - lessPart + d end
    return whole - lessWhole, part - lessPart
  end

  -- convert returns an amount at one rate as that of the same units at another, rounded up.
  local function convert(whole, part, from, to)
    if isSameRate(from, to) then return whole, part end
    local units, fraction = muladd(whole, from.d, part, from.c)
    local ticks, rest = muldiv(fraction, to.c, from.c)
    return muladd(units, to.c, ticks + min(rest, 1), to.d)
  end

  -- setRate gives s another rate, and keeps the units that are in use at a time. It does
  -- nothing if they would take too long to refill.
  function bucket.setRate(s, rate, time)
    if s.a >= time then
      local whole, part = convert(s.a - time, s.b, s, rate)
      if whole >= MAX_LEVEL then return end
      s.a, s.b = time + whole, part
    elseif s.b > 0 then
      s.a, s.b = s.a + 1, 0
    end
    s.c, s.d = rate.c, rate.d
  end

  -- speedUp moves s to a rate that is faster than its own, and returns whether it did. The
  -- turns that were promised, up to booked, keep their places.
  function bucket.speedUp(s, rate, t, booked)
    if not isFaster(rate, s) then return false end
    bucket.setRate(s, rate, max(t, booked))
    return true
  end

  -- follow moves s to a rate, unless that is slower and a turn is pending. It returns the rate
  -- at which to charge: with a turn pending, units last as long as they would at the caller's.
  function bucket.follow(s, rate, t, booked)
    if not bucket.speedUp(s, rate, t, booked) and booked <= t and not isSameRate(s, rate) then bucket.setRate(s, rate, t) end
    return booked > t and rate or s
  end

  -- cut leaves at most so many units in use at a time, and returns whether there were more.
  function bucket.cut(s, units, time)
    local whole, part = muldiv(units, s.c, s.d)
    if not isLess(time + whole, part, s.a, s.b) then return false end
    s.a, s.b = time + whole, part
    return true
  end

  function bucket.advance(s, t, rule)
    if s.a < t or s.a == t and s.b == 0 then s.a, s.b, s.c, s.d = t, 0, rule.c, rule.d end
  end

  function bucket.used(s, t)
    if s.a < t then return 0 end
    local units, part = muladd(s.a - t, s.d, s.b, s.c)
    return units + min(part, 1)
  end

  function bucket.earliest(_, t) return t end

  -- charge adds the time that n units take at a rate, or else at the stored one. It returns
  -- that amount.
  function bucket.charge(s, t, n, rate)
    rate = rate or s
    local whole, part = muldiv(n, rate.c, rate.d)
    if s.d ~= rate.d then
      local ticks, rest = muldiv(part, s.d, rate.d)
      whole, part = muladd(whole, s.d, ticks + min(rest, 1), s.d)
    end
    s.a, s.b = s.a + whole, s.b + part
    if s.b >= s.d then s.a, s.b = s.a + 1, s.b - s.d end
    if s.a >= t + MAX_LEVEL then s.a, s.b = t + MAX_LEVEL, 0 end
    return whole, part
  end

  -- lower takes an amount off s, and stops where s is unused at t.
  function bucket.lower(s, t, whole, part)
    if s.a < t then return end
    s.a, s.b = minus(s.a, s.b, whole, part, s.d)
    if s.a < t then s.a, s.b = t, 0 end
  end

  -- stillCounting returns how much of an amount at some rate has not refilled after elapsed
  -- microseconds, at the faster of that rate and the stored one. It is at the stored rate.
  function bucket.stillCounting(s, rate, whole, part, elapsed)
    if isFaster(rate, s) then whole, elapsed = whole - elapsed, 0 end
    if whole < 0 then return 0, 0 end
    whole, part = convert(whole, part, rate, s)
    if whole < elapsed then return 0, 0 end
    return whole - elapsed, part
  end

  -- left returns the amount, at the rule's rate, that a charge left in use elapsed microseconds
  -- ago. That is some units and some time. If life is not 0, they were to last only that long, at
  -- a faster rate which may have held until now.
  function bucket.left(rule, units, time, life, elapsed)
    local whole, part = muldiv(units, rule.c, rule.d)
    whole = whole + time
    if life > 0 and elapsed > 0 then
      local lasting = muldiv(min(whole, EXACT), max(life - elapsed, 0), life) + min(elapsed, life)
      if lasting <= whole then whole, part = lasting, 0 end
    end
    if rule.shape.hasPlans then return whole, part end
    return lesser(whole, part, muldiv(2 * rule.capacity, rule.c, rule.d)) -- More is from before it was lowered.
  end

  -- unpromised returns as much of an amount as s can lose and still hold the units of the key's
  -- last turn, if that is pending. Refunds that overlap could otherwise give that turn twice.
  function bucket.unpromised(s, t, state, whole, part)
    if state.booked <= t then return whole, part end
    local promised, promisedPart = muldiv(state.lastUnits, s.c, s.d)
    local most, mostPart = minus(s.a - state.booked, s.b, promised, promisedPart, s.d)
    if most < 0 then return 0, 0 end
    return lesser(whole, part, most, mostPart)
  end

  -- refund gives back up to n units of a charge that left an amount in use.
  function bucket.refund(s, t, n, state, rule, elapsed, leftWhole, leftPart)
    -- Turns must not rest on an amount that may be a guess, or out of date.
    if state.booked > t then leftWhole, leftPart = lesser(leftWhole, leftPart, muldiv(n, rule.c, rule.d)) end
    local whole, part = bucket.stillCounting(s, rule, leftWhole, leftPart, elapsed)
    bucket.lower(s, t, lesser(whole, part, muldiv(n, s.c, s.d)))
  end

  -- drains returns the first time at which s holds at most so many units.
  function bucket.drains(s, units)
    local whole, part = muldiv(units, s.c, s.d)
    return s.a - whole + (s.b > part and 1 or 0)
  end

  function bucket.lapses(s) return s.a + 1 end

  function bucket.report(s, t, _, rule)
    if isSameRate(s, rule) then return pack('>I7I7I7', s.a - t, s.b, 0) end
    return pack('>I7I7I7I7', s.a - t, s.b, s.c, s.d)
  end

  bucket.convert, bucket.minus = convert, minus
  return bucket
end
