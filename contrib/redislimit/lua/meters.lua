-- A meter is the arithmetic of one kind of rule, on a record s at time t:
--   carry(rule, s, from, t)  fill s with the usage in another rule's record
--   advance(rule, s, t)      bring s up to t
--   fits(rule, s, t, n)      whether n units pass
--   charge(rule, s, t, n)    add them, and return when s will be unused
--   refund(rule, s, t, n, charged)
--   report(rule, s, t, n)    three numbers for the client to make a Decision of
local function newMeters(logs)
  local min, max, fmod = math.min, math.max, math.fmod

  -- muldiv returns the quotient and remainder of a * b / c, for c up to 2^52.
  local function muldiv(a, b, c)
    if a * b < EXACT then
      local m = a * b % c
      return (a * b - m) / c, m
    end
    if a > b then a, b = b, a end
    local q, m, bm = 0, 0, fmod(b, c)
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

  -- muladd is muldiv for (a * b + x) / c.
  local function muladd(a, b, x, c)
    local q, m = muldiv(a, b, c)
    local rest = fmod(m + x, c)
    return q + (m + x - rest) / c, rest
  end

  -- A bucket is unused at a + b/d microseconds. A unit takes c/d microseconds.
  local bucket = {}

  function bucket.carry(rule, s, from, t)
    if from.a < t then return end
    local units, part = muladd(from.a - t, from.d, from.b, from.c)
    if units >= 2 * rule.capacity then units, part = 2 * rule.capacity, 0 end
    local ticks, rest = muldiv(part, rule.span, from.c)
    s.a, s.b = muladd(units, rule.span, ticks + min(rest, 1), rule.rate)
    s.a = s.a + t
  end

  function bucket.advance(rule, s, t)
    if s.a < t then s.a, s.b = t, 0 end
    s.c, s.d = rule.span, rule.rate
  end

  function bucket.fits(rule, s, t, n)
    local whole, part = muladd(n, rule.span, s.b, rule.rate)
    whole = whole + (s.a - t)
    return whole < rule.depth or whole == rule.depth and part <= rule.depthPart
  end

  function bucket.charge(rule, s, t, n)
    local whole, part = muladd(n, rule.span, s.b, rule.rate)
    local most, mostPart = muladd(2, rule.depthPart, 0, rule.rate)
    s.a, s.b, most = s.a + whole, part, t + most + 2 * rule.depth
    if s.a > most or s.a == most and s.b > mostPart then s.a, s.b = most, mostPart end
    return s.a + 1
  end

  function bucket.refund(rule, s, t, n)
    local whole, part = muldiv(n, rule.span, rule.rate)
    s.a, s.b = s.a - whole, s.b - part
    if s.b < 0 then s.a, s.b = s.a - 1, s.b + rule.rate end
    bucket.advance(rule, s, t)
  end

  function bucket.report(_, s, t) return s.a - t, s.b, 0 end

  -- The window that starts at a holds b units, and the one before it c, under a
  -- limit of d. A fixed window's c is 0.
  local window = {}

  local function rolled(rule, s, t)
    local start = t - fmod(t, rule.span)
    if start == s.a then return start, s.b, s.c end
    return start, 0, rule.kind == 3 and start == s.a + rule.span and min(s.b, s.d) or 0
  end

  function window.carry(rule, s, from, t)
    local start, current, previous = rolled(rule, from, t)
    s.a, s.b, s.c, s.d = start, min(current, 2 * rule.capacity), min(previous, 2 * rule.capacity), rule.capacity
  end

  function window.advance(rule, s, t)
    s.a, s.b, s.c = rolled(rule, s, t)
    s.d = rule.capacity
  end

  function window.fits(rule, s, t, n)
    local room = rule.capacity - s.b - n
    if s.c <= room then return true end
    local weight, rest = muldiv(s.c, s.a + rule.span - t, rule.span)
    return weight + min(rest, 1) <= room
  end

  function window.charge(rule, s, _, n)
    s.b = min(s.b + n, 2 * rule.capacity)
    return s.a + (rule.kind == 3 and 2 or 1) * rule.span
  end

  function window.refund(rule, s, _, n, charged)
    if charged >= s.a and charged < s.a + rule.span then s.b = max(s.b - n, 0) end
  end

  function window.report(_, s) return s.b, s.c, 0 end

  -- In a sliding log's record, a is the number of its log, which it shares with
  -- the rule it replaced. The entries before b, and c units of entry b, do not
  -- count against this rule.
  local log = {}

  local function hidden(s, i)
    return i == s.b and i <= s.log.b and min(s.c, logs.entry(s.log, i).units) or 0
  end

  function log.advance(rule, s, t)
    s.live = logs.after(s.log, t - rule.span)
    s.head = max(s.live, s.b)
    s.used = logs.sum(s.log, s.head) - hidden(s, s.head)
  end

  function log.carry(rule, s, _, t)
    log.advance(rule, s, t)
    if s.used > 2 * rule.capacity then
      s.b = logs.leaving(s.log, s.head, 2 * rule.capacity)
      s.c = logs.sum(s.log, s.b) - 2 * rule.capacity
    end
  end

  function log.fits(rule, s, _, n) return s.used + n <= rule.capacity end

  function log.charge(rule, s, t, n)
    n = min(n, 2 * rule.capacity - s.used)
    if n > 0 then
      logs.append(s.log, t, n)
      s.used = s.used + n
    end
    logs.trim(s.log, s.live)
    s.log.written, s.log.expires = t, max(s.log.expires, t + rule.span)
    return s.log.expires
  end

  function log.refund(_, s, _, n, charged)
    local i = logs.after(s.log, charged - 1)
    if i < s.head or i > s.log.b or logs.entry(s.log, i).time ~= charged then return end
    n = min(n, logs.entry(s.log, i).units - hidden(s, i))
    if n > 0 then logs.refund(s.log, i, n) end
  end

  function log.report(rule, s, t, n)
    local function wait(units)
      if s.used <= units then return 0 end
      return logs.entry(s.log, logs.leaving(s.log, s.head, units)).time + rule.span - t
    end
    return s.used, n > 0 and wait(rule.capacity - n) or 0, wait(0)
  end

  return {bucket, window, window, log}
end
