-- newIds returns the functions that make a call happen once, however often it arrives.
--
-- An id is a lane and a number. A client has one call at a time on each lane of a key, and the
-- numbers rise. So a key need only remember the last number of each lane, and a call whose number
-- is not above that has been made or called off. Lanes are shared out among 256 fields. Each
-- has the time of the last entry that it has forgotten, and then its entries, the oldest first.
local function newIds()
  local ENTRY, SIZE, MAX_ENTRIES, LIFE, CLOCK_ERROR = '>c12I7I7', 26, 256, 86400e6, 1e6
  local ids = {}

  -- load returns the id that starts at an offset. Its fields are:
  --   at         when the call was made, if it is late
  --   isRepeat   whether it may have been sent before
  --   last, time the number that the key has for the lane, or 0, and when that call was made
  --   isUnknown  whether the key may have had this very id, and forgotten it
  function ids.load(key, offset)
    local lane, number, at, sent = unpack('>c12I7I7I7', data, offset)
    local id = {lane = lane, number = number, at = at > 0 and math.min(at, now), isRepeat = sent > 0, last = 0}
    id.field = 'i' .. lane:sub(12)
    id.others = call('HGET', key, id.field) or pack('>I7', 0)
    local place = id.others:find(lane, 8, true)
    if place then
      id.last, id.time = unpack('>I7I7', id.others, place + 12)
      id.others = id.others:sub(1, place - 1) .. id.others:sub(place + SIZE)
    else
      id.isUnknown = sent > 0 and unpack('>I7', id.others) + CLOCK_ERROR >= sent
    end
    return id
  end

  -- save records that the call of an id was made at a time. The key must exist.
  function ids.save(key, id, time)
    local text, first, forgotten = id.others, 8, unpack('>I7', id.others)
    while first < #text do
      local made = unpack('>I7', text, first + 19)
      if made > now - LIFE and #text - first < (MAX_ENTRIES - 1) * SIZE then break end
      first, forgotten = first + SIZE, math.max(forgotten, made)
    end
    write('HSET', key, id.field, pack('>I7', forgotten) .. text:sub(first) .. pack(ENTRY, id.lane, id.number, time))
  end

  return ids
end
