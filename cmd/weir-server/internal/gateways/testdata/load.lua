-- Ends wrk once it has had as many answers as its first argument, of which as many as its second
-- have passed. So no request that was allowed is still on its way to the application.
local answers, quota
local passed, denied, other = 0, 0, 0

function init(args)
  answers, quota = tonumber(args[1]), tonumber(args[2])
end

function response(status)
  if status == 200 then
    passed = passed + 1
  elseif status == 429 then
    denied = denied + 1
  else
    other = other + 1
  end
  if passed + denied + other >= answers and passed >= quota then
    print(string.format("passed %d, failed %d.", passed, other))
    os.exit(0)
  end
end
