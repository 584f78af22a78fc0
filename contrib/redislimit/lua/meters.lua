-- A meter is the arithmetic of one algorithm, on a record s at time t:
--   advance(s, t, rule)       bring s up to t; true means that the rule has no window for t
--   used(s, t)                the units in use, rounded up; s need not have been advanced
--   earliest(s, t)            when the first charge that a refund can still find was made
--   charge(s, t, n)           add n units
--   backdate(s, t, n, at)     add n units that were used at an earlier time, and return true, if
--                             they still count; a bucket has none
--   refund(s, t, n, charged)  give back up to n units; a bucket's takes other arguments
--   lapses(s, t)              when s will be unused
--   report(s, t, n, rule)     numbers for the client to make a Decision of
-- newMeters returns them by algorithm.
local function newMeters(logs, bucket)
  local min, max, fmod = math.min, math.max, math.fmod

  local function report(a, b, c) return pack('>I7I7I7', a, b, c) end

  -- room returns how many of n units a count can take before it reaches its ceiling.
  local function room(s, count, n) return min(n, 2 * min(10 * s.shape.period, 1e15) - count) end

  -- The window that starts at a holds b units, and the one before it c. A fixed window
  -- forgets the one before, and a concurrency rule weighs it in full.
  local window = {}

  local function windowAt(s, t)
    local length = s.shape.length
    if t < s.a + length then return s.a, s.b, s.c end
    local start = t - fmod(t, length)
    return start, 0, s.shape.algorithm ~= FIXED and start == s.a + length and s.b or 0
  end

  function window.advance(s, t) s.a, s.b, s.c = windowAt(s, t) end

  function window.used(s, t)
    local start, count, previous = windowAt(s, t)
    if previous == 0 or s.shape.algorithm == CONCURRENCY then return count + previous end
    local weight, rest = muldiv(previous, start + s.shape.length - t, s.shape.length)
    return count + weight + min(rest, 1)
  end

  function window.earliest(s, t) return windowAt(s, t) - (s.shape.algorithm == CONCURRENCY and s.shape.length or 0) end

  function window.charge(s, _, n) s.b = s.b + room(s, s.b, n) end

  function window.backdate(s, t, n, at)
    if at >= s.a then
      window.charge(s, t, n)
    elseif at >= s.a - s.shape.length and s.shape.algorithm ~= FIXED then
      s.c = s.c + room(s, s.c, n)
    else
      return false
    end
    return true
  end

  function window.refund(s, _, n, charged)
    if charged >= s.a + s.shape.length then return end
    if charged >= s.a then
      s.b = max(s.b - n, 0)
    elseif charged >= s.a - s.shape.length then
      s.c = max(s.c - n, 0)
    end
  end

  function window.lapses(s) return s.a + (s.shape.algorithm == FIXED and 1 or 2) * s.shape.length end

  function window.report(s) return report(s.b, s.c, 0) end

  -- A calendar's window from a to c holds b units. The rule brings the edges of the
  -- three windows round the client's time.
  local calendar = {charge = window.charge}

  function calendar.advance(s, t, rule)
    if t < s.c then return end
    for i = 1, 3 do
      if t >= rule.edges[i] and t < rule.edges[i + 1] then
        s.a, s.b, s.c = rule.edges[i], 0, rule.edges[i + 1]
        return
      end
    end
    return true
  end

  function calendar.used(s, t) return t < s.c and s.b or 0 end

  function calendar.earliest(s, t) return t < s.c and s.a or t end

  function calendar.backdate(s, t, n, at) return at >= s.a and window.backdate(s, t, n, at) end

  function calendar.refund(s, _, n, charged)
    if charged >= s.a and charged < s.c then s.b = max(s.b - n, 0) end
  end

  function calendar.lapses(s) return s.c end

  function calendar.report(s, t) return report(s.b, s.c - t, 0) end

  -- A sliding log's entries from s.head on still count.
  local log = {}

  function log.advance(s, t) s.head = logs.after(s, t - s.shape.length) end

  function log.used(s, t) return logs.sum(s, logs.after(s, t - s.shape.length)) end

  function log.earliest(s, t) return t - s.shape.length + 1 end

  function log.charge(s, t, n)
    n = room(s, logs.sum(s, s.head), n)
    if n > 0 then logs.append(s, t, n) end
  end

  -- Entries are in order of time, so the units join the next one if there is any.
  function log.backdate(s, t, n, at)
    n = room(s, logs.sum(s, s.head), n)
    if at <= t - s.shape.length or n <= 0 then return false end
    local i = logs.after(s, at - 1)
    if i > s.b then logs.append(s, at, n) else logs.refund(s, i, -n) end
    return true
  end

  -- refundBackdated takes the units from the first few entries that could have been given them.
  local function refundBackdated(s, t, n, charged)
    if charged <= t - s.shape.length then return end
    local first = logs.after(s, charged - 1)
    for i = first, min(first + 63, s.b) do
      local units = min(n, logs.entry(s, i).units)
      if units > 0 then logs.refund(s, i, units) end
      n = n - units
      if n == 0 then return end
    end
  end

  -- The entry is the one nearest in time, if that is within the tolerance.
  function log.refund(s, t, n, charged, tolerance, wasBackdated)
    if wasBackdated then return refundBackdated(s, t, n, charged) end
    local function distance(i) return i >= s.head and i <= s.b and math.abs(logs.entry(s, i).time - charged) or EXACT end
    local i = logs.after(s, charged - 1)
    if distance(i - 1) < distance(i) then i = i - 1 end
    if distance(i) > tolerance then return end
    n = min(n, logs.entry(s, i).units)
    if n > 0 then logs.refund(s, i, n) end
  end

  function log.lapses(s, t) return t + s.shape.length end

  function log.report(s, t, n, rule)
    local used = logs.sum(s, s.head)
    local function wait(units)
      if used <= units then return 0 end
      return logs.entry(s, logs.leaving(s, s.head, units)).time + s.shape.length - t
    end
    return report(used, n > 0 and wait(max(rule.capacity - n, 0)) or 0, wait(0))
  end

  return {[TOKEN] = bucket, bucket, window, window, log, calendar, window}
end
