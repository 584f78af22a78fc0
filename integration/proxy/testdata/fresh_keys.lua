-- A script for wrk, on one thread, with the arguments KEYS and PER_KEY. It sends
-- PER_KEY requests in a row under each key, which wrk spreads over its
-- connections. Once all are answered it prints their statuses and exits.

local total, per_key
local released, sent, answered = 0, 0, 0
local passed, denied = 0, 0

function init(args)
  per_key = tonumber(args[2])
  total = tonumber(args[1]) * per_key
end

-- wrk asks before each request. Connections idle once the last is on its way.
function delay()
  released = released + 1
  return released <= total and 0 or 3600 * 1000
end

function request()
  local key = math.floor(sent / per_key)
  -- At the start wrk asks for one request that it checks and does not send.
  if released > 0 then
    sent = sent + 1
  end
  return wrk.format(nil, nil, { ["X-Key"] = "key-" .. key })
end

function response(status)
  answered = answered + 1
  if status == 200 then
    passed = passed + 1
  elseif status == 429 then
    denied = denied + 1
  end
  if answered == total then
    print(string.format("sent %d, passed %d, denied %d.", sent, passed, denied))
    os.exit(0)
  end
end
