-- A shape is what a record says of the rule that wrote it, and is all that pairing needs.
-- Its text is 20 bytes, which stored.go makes.
local UNNAMED = '\0\0\0\0\0'

local function parseShape(text)
  local first, name, period, zone, numbers = unpack('>Bc5dc3c3', text)
  local algorithm = first % 64
  return {
    text = text, algorithm = algorithm, hasPlans = first >= 64, name = name, period = period, zone = zone, numbers = numbers,
    isBucket = algorithm <= LEAKY, isConcurrency = algorithm == CONCURRENCY, length = math.floor(period / 1000 + 0.5),
  }
end

-- newPairing returns the twin of Go's package pairing, to which a test holds it. Its
-- functions take shapes.
local function newPairing()
  local pairing = {}

  -- countsAlike reports whether one record can serve two shapes as it is.
  function pairing.countsAlike(a, b)
    return a.isBucket and b.isBucket or a.algorithm == b.algorithm and a.period == b.period and a.zone == b.zone
  end

  function pairing.namesAgree(a, b) return a.name == b.name or a.name == UNNAMED or b.name == UNNAMED end

  function pairing.keeps(from, to) return to.period >= from.period or from.isBucket and to.isBucket or to.isConcurrency end

  -- distance orders the reasons for which two shapes could pair, or is nil if there is
  -- none. Unlike a list of rules, a key can hold one name twice, in different shapes.
  function pairing.distance(a, b)
    if a.isConcurrency ~= b.isConcurrency then return nil end
    if a.name ~= UNNAMED and a.name == b.name then return pairing.countsAlike(a, b) and -5 or -4 end
    if a.period ~= b.period then
      if not (a.isBucket and b.isBucket or a.isConcurrency) then return nil end
      return math.max(a.period, b.period) / math.min(a.period, b.period)
    end
    if a.algorithm ~= b.algorithm then return 0 end
    if a.zone ~= b.zone then return -1 end
    return a.numbers == b.numbers and -3 or -2
  end

  -- pair returns, for each of to that has a pair, that element of from. The elements of
  -- both have a field shape, and pair only if may accepts them.
  function pairing.pair(from, to, may)
    local candidates = {}
    for j, t in ipairs(to) do
      for i, f in ipairs(from) do
        local distance = pairing.distance(f.shape, t.shape)
        if distance and may(f, t) then
          candidates[#candidates + 1] = {from = f, to = j, distance = distance, order = #candidates + (i == j and 0 or EXACT)}
        end
      end
    end
    table.sort(candidates, function(a, b) return a.distance < b.distance or a.distance == b.distance and a.order < b.order end)
    local match, taken = {}, {}
    for _, c in ipairs(candidates) do
      if not match[c.to] and not taken[c.from] then match[c.to], taken[c.from] = c.from, true end
    end
    return match
  end

  return pairing
end
