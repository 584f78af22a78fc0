-- newStored returns the functions that read and write a key. Its state is a list of records,
-- the last writer's first, with the fields of the trailer:
--   block      when its block ends
--   booked     the last turn promised
--   kept       a time until which it must not expire, whatever its records
--   blockedAt  when a block was last set or lifted
--   reset      when it was last reset
--   epoch      how often usage has been forgiven, by a reset or by lowering a bucket
--   turns      the number of the last reservation that stands
--   lastUnits  the units of the last turn promised
--   oldUntil   when the key of layout 1 lapses, if an import has left that in place
local function newStored(logs)
  local VERSION, MAX_RECORDS, HAS_TAIL = 2, 32, 128
  local RECORD, TAIL, TRAILER = '>c20I7I7I7I7I7I7', '>I7I7I7', '>I7I7I7I7I7I7I7I7I7'
  local max = math.max
  local stored, shapes = {}, {}

  -- shape returns one table for each text, so shapes can be compared with ==.
  function stored.shape(text)
    shapes[text] = shapes[text] or parseShape(text)
    return shapes[text]
  end

  -- record returns an unused record for a key, which the caller adds to its state.
  function stored.record(state, shape)
    local s = {shape = shape, expires = 0, written = 0, a = 0, b = 0, c = 0, d = 0, since = 0, first = 0, number = 0}
    if shape.algorithm == LOG then
      state.lastLog = state.lastLog + 1
      s.a, s.number = 1, state.lastLog
      logs.open(s, state.key)
    end
    return s
  end

  local function readRecord(state, value, at)
    if #value - at < 61 then return nil end
    local text, expires, written, a, b, c, d, after = unpack(RECORD, value, at)
    local first = text:byte()
    local shape = stored.shape(first < HAS_TAIL and text or string.char(first - HAS_TAIL) .. text:sub(2))
    local s = {shape = shape, expires = expires, written = written, a = a, b = b, c = c, d = d, since = 0, first = 0, number = 0}
    if shape.algorithm > CONCURRENCY or first >= HAS_TAIL and #value - after < 20 then return nil end
    if first >= HAS_TAIL then s.since, s.first, s.number, after = unpack(TAIL, value, after) end
    if shape.algorithm == LOG then logs.open(s, state.key) end
    state[#state + 1], state.had, state.lastLog = s, max(state.had, expires), max(state.lastLog, s.number)
    return after
  end

  -- load returns the state of a key whose field s holds value, which may be false or an
  -- error. If the value is not of this layout, it returns nil and the answer to give.
  function stored.load(key, value)
    local state = {
      key = key, exists = value, had = 0, lastLog = 0,
      block = 0, booked = 0, kept = 0, blockedAt = 0, reset = 0, epoch = 0, turns = 0, lastUnits = 0, oldUntil = 0,
    }
    if not value then return state end
    if type(value) == 'table' then
      if not value.err:find('WRONGTYPE', 1, true) then error(value) end
      return nil, pack('B', FOREIGN)
    end
    local version, records = value:byte(1, 2)
    if version and version > VERSION then return nil, pack('BB', LATER_VERSION, version) end
    local at = version == VERSION and records and 3
    for _ = 1, records or 0 do at = at and readRecord(state, value, at) end
    if at == #value - 62 then
      state.block, state.booked, state.kept, state.blockedAt, state.reset, state.epoch,
        state.turns, state.lastUnits, state.oldUntil, at = unpack(TRAILER, value, at)
      state.had = max(state.had, state.block, state.kept)
    end
    if at ~= #value + 1 then return nil, pack('B', FOREIGN) end
    return state
  end

  local function packRecord(s)
    local text = s.shape.text
    if s.since == 0 and s.number == 0 then return pack(RECORD, text, s.expires, s.written, s.a, s.b, s.c, s.d) end
    text = string.char(text:byte() + HAS_TAIL) .. text:sub(2)
    return pack(RECORD, text, s.expires, s.written, s.a, s.b, s.c, s.d) .. pack(TAIL, s.since, s.first, s.number)
  end

  -- save writes a state whose first records, up to own, are the caller's. If there are
  -- such, it drops the others that have lapsed or are too many. A log goes once it is empty.
  function stored.save(state, own)
    local parts, needed = {''}, max(state.block, state.kept)
    for i, s in ipairs(state) do
      local stays = i <= own or own == 0 or s.expires > now and #parts <= MAX_RECORDS
      if s.shape.algorithm == LOG then
        if not stays then s.expires = 0 end
        logs.flush(s, stays and (s.head or s.a) or s.b + 1)
        stays = stays or s.a <= s.b
      end
      if stays then parts[#parts + 1], needed = packRecord(s), max(needed, s.expires) end
    end
    state.exists = needed > now
    if not state.exists then return write('UNLINK', state.key) end
    parts[1] = pack('BB', VERSION, #parts - 1)
    if max(state.block, state.booked, state.kept) >= now or state.epoch > 0 then
      parts[#parts + 1] = pack(TRAILER, state.block, state.booked, state.kept, state.blockedAt, state.reset, state.epoch,
        state.turns, state.lastUnits, state.oldUntil)
    end
    write('HSET', state.key, 's', table.concat(parts))
    expire(state.key, state.had, needed)
  end

  -- lastWrite returns when a record of the key was last written, or 0.
  function stored.lastWrite(state)
    local last = 0
    for _, s in ipairs(state) do last = max(last, s.written) end
    return last
  end

  -- reset forgets all but the reset itself, which was made at a time. That is kept for as long as
  -- the usage would have been, and at least until another time, so that no earlier reservation,
  -- no late call and no key of layout 1 can undo it.
  function stored.reset(state, at, kept)
    local fresh = stored.load(state.key, false)
    fresh.kept, fresh.reset, fresh.epoch = max(state.kept, state.booked, kept), at, state.epoch + 1
    for _, s in ipairs(state) do fresh.kept = max(fresh.kept, s.expires) end
    if state.exists then write('UNLINK', state.key) end
    stored.save(fresh, 0)
    state.exists = true
  end

  return stored
end
