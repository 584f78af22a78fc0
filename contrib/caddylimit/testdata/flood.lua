-- A script for wrk, on one thread, with the arguments COUNT and PREFIX. It sends each
-- request under a new key with that prefix, and exits once COUNT are answered.

local total, prefix
local sent, answered = 0, 0

function init(args)
  total, prefix = tonumber(args[1]), args[2] .. "-"
end

function request()
  sent = sent + 1
  return "GET / HTTP/1.1\r\nHost: test\r\nX-Key: " .. prefix .. sent .. "\r\n\r\n"
end

function response()
  answered = answered + 1
  if answered == total then
    os.exit(0)
  end
end
