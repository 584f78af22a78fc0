-- A meter is the arithmetic of one kind of rule, on a record s at time t:
--   carry(rule, s, t, ahead)      cap the usage of a rule that SetRules has replaced
--   advance(rule, s, t)           bring s up to t
--   fits(rule, s, t, n)           whether n units pass
--   charge(rule, s, t, n, ahead)  add them, and return when s will be unused
--   refund(rule, s, t, n, charged)
--   report(rule, s, t, n)         numbers for the client to make a Decision of
--   merge(s, other, t)            raise s to the usage in an older record, if that is more
-- The record may have been written under other numbers. Ahead is how far in the
-- future the key's last reservation lies.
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

  local function report(a, b, c) return pack('>I7I7I7', a, b, c) end

  local function hasOwnRate(rule, s) return s.c == rule.span and s.d == rule.rate end

  -- ceiling returns the most units that s may hold: twice the rule's capacity besides
  -- those reserved, and no more than its timestamp can count.
  local function ceiling(rule, s, ahead)
    if ahead == 0 then return 2 * rule.capacity end
    return 2 * rule.capacity + min(muladd(ahead, s.d, s.c - 1, s.c), math.floor(EXACT / 4 / rule.span * rule.rate))
  end

  -- carry gives s the rule's rate, and keeps its units up to the ceiling.
  function bucket.carry(rule, s, t, ahead)
    if s.a >= t then
      local units, part = muladd(s.a - t, s.d, s.b, s.c)
      local most = ceiling(rule, s, ahead)
      if units >= most then units, part = most, 0 end
      local ticks, rest = muldiv(part, rule.span, s.c)
      s.a, s.b = muladd(units, rule.span, ticks + min(rest, 1), rule.rate)
      s.a = s.a + t
    end
    s.c, s.d = rule.span, rule.rate
  end

  function bucket.advance(rule, s, t)
    if s.a < t or s.a == t and s.b == 0 then s.a, s.b, s.c, s.d = t, 0, rule.span, rule.rate end
  end

  function bucket.merge(s, other, t)
    if (other.a - t) * other.d / other.c > (s.a - t) * s.d / s.c then s.a, s.b, s.c, s.d = other.a, other.b, other.c, other.d end
  end

  function bucket.fits(rule, s, t, n)
    local units, part = muladd(s.a - t, s.d, s.b, s.c)
    return units + min(part, 1) + n <= rule.capacity
  end

  local function isAbove(s, a, b) return s.a > a or s.a == a and s.b > b end

  -- adopt prepares s for a charge, if it was written under other numbers.
  function bucket.adopt(rule, s, t, ahead)
    if s.copied or not hasOwnRate(rule, s) then bucket.carry(rule, s, t, ahead) end
  end

  function bucket.add(s, n)
    local whole, part = muladd(n, s.c, s.b, s.d)
    s.a, s.b = s.a + whole, part
  end

  function bucket.charge(rule, s, t, n, ahead)
    if n > 0 then
      bucket.adopt(rule, s, t, ahead)
      local most, part = muldiv(ceiling(rule, s, ahead), s.c, s.d)
      most = t + most
      if isAbove(s, most, part) then most, part = s.a, s.b end
      bucket.add(s, n)
      if isAbove(s, most, part) then s.a, s.b = most, part end
    end
    return s.a + 1
  end

  -- refund keeps back what refills in the microseconds built, if that is given.
  function bucket.refund(rule, s, t, n, _, built)
    local whole, part = muldiv(n, s.c, s.d)
    whole = whole - (built or 0)
    if whole < 0 then return false end
    s.a, s.b = s.a - whole, s.b - part
    if s.b < 0 then s.a, s.b = s.a - 1, s.b + s.d end
    bucket.advance(rule, s, t)
    return whole > 0 or part > 0
  end

  -- drains returns the first time at which s holds at most that many units.
  function bucket.drains(s, units)
    local whole, part = muldiv(units, s.c, s.d)
    return s.a - whole + (s.b > part and 1 or 0)
  end

  -- turn returns when the last n units of s may be used.
  function bucket.turn(rule, s, n) return bucket.drains(s, rule.leaky and n or rule.capacity) end

  function bucket.report(rule, s, t)
    if hasOwnRate(rule, s) then return report(s.a - t, s.b, 0) end
    return report(s.a - t, s.b, s.c) .. pack('>I7', s.d)
  end

  -- The window that starts at a holds b units, of which at most d weigh in the next.
  -- The one before it weighs c, which is 0 for a fixed window.
  local window = {}

  function window.advance(rule, s, t)
    local start = t - fmod(t, rule.span)
    if start ~= s.a then
      s.a, s.b, s.c, s.d = start, 0, rule.kind == 3 and start == s.a + rule.span and min(s.b, s.d) or 0, rule.capacity
    end
  end

  function window.carry(rule, s, t)
    window.advance(rule, s, t)
    s.b, s.c, s.d = min(s.b, 2 * rule.capacity), min(s.c, 2 * rule.capacity), rule.capacity
  end

  function window.merge(s, other)
    if other.a == s.a and other.b > s.b then s.b, s.d = other.b, other.d end
    if other.a == s.a and other.c > s.c then s.c = other.c end
  end

  function window.fits(rule, s, t, n)
    local room = rule.capacity - s.b - n
    if s.c <= room then return true end
    local weight, rest = muldiv(s.c, s.a + rule.span - t, rule.span)
    return weight + min(rest, 1) <= room
  end

  -- count adds up to n units, and returns whether it added any.
  local function count(rule, s, n)
    n = min(n, 2 * rule.capacity - s.b)
    if n > 0 then s.b = s.b + n end
    return n > 0
  end

  function window.charge(rule, s, _, n)
    if count(rule, s, n) then s.d = rule.capacity end
    return s.a + (rule.kind == 3 and 2 or 1) * rule.span
  end

  function window.refund(rule, s, _, n, charged)
    if charged >= s.a and charged < s.a + rule.span then s.b = max(s.b - n, 0) end
  end

  function window.report(_, s) return report(s.b, s.c, min(s.b, s.d)) end

  -- A calendar's window from a to c holds b units. The rule brings the edges of the
  -- three windows round the client's time. Advance returns true if t is in none.
  local calendar = {merge = window.merge}

  function calendar.advance(rule, s, t)
    if t < s.c then return end
    local edges = {rule.span, rule.rate, rule.depth, rule.depthPart}
    for i = 1, 3 do
      if t >= edges[i] and t < edges[i + 1] then
        s.a, s.b, s.c = edges[i], 0, edges[i + 1]
        return
      end
    end
    return true
  end

  function calendar.carry(rule, s) s.b = min(s.b, 2 * rule.capacity) end

  function calendar.fits(rule, s, _, n) return s.b + n <= rule.capacity end

  function calendar.charge(rule, s, _, n)
    count(rule, s, n)
    return s.c
  end

  function calendar.refund(_, s, _, n, charged)
    if charged >= s.a and charged < s.c then s.b = max(s.b - n, 0) end
  end

  function calendar.report(_, s, t) return report(s.b, s.c - t, 0) end

  -- A concurrency rule is a sliding window whose previous count weighs in full.
  local concurrency = {advance = window.advance, merge = window.merge, report = window.report, carry = function() end}

  function concurrency.fits(rule, s, _, n) return s.b + s.c + n <= rule.capacity end

  function concurrency.charge(rule, s, _, n)
    count(rule, s, n)
    s.d = EXACT
    return s.a + 2 * rule.span
  end

  function concurrency.refund(rule, s, t, n, charged)
    if charged < s.a and charged >= s.a - rule.span then s.c = max(s.c - n, 0) end
    window.refund(rule, s, t, n, charged)
  end

  -- In a sliding log's record, a is the number of its log, which it shares with
  -- the rule it replaced. The entries before b, and c units of entry b, do not
  -- count against this rule.
  local log = {}

  function log.merge(s, other)
    if other.a == s.a and (other.b < s.b or other.b == s.b and other.c < s.c) then s.b, s.c = other.b, other.c end
  end

  local function hidden(s, i)
    return i == s.b and i <= s.log.b and min(s.c, logs.entry(s.log, i).units) or 0
  end

  function log.advance(rule, s, t)
    s.live = logs.after(s.log, t - rule.span)
    s.head = max(s.live, s.b)
    s.used = logs.sum(s.log, s.head) - hidden(s, s.head)
  end

  function log.carry(rule, s, t)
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
    return report(s.used, n > 0 and wait(max(rule.capacity - n, 0)) or 0, wait(0))
  end

  return {bucket, window, log, calendar, concurrency}
end
