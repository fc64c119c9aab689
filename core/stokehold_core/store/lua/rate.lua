-- Spend from tenants' request allowances. rate:TENANT holds the time at which an allowance is full again.
-- ARGV, for each request: the tenant, its requests per minute, how many to spend.
-- Replies for each: 0, or the milliseconds until it could pass.

local waits = {}
for i = 3, #ARGV, 3 do
  local allowance, per_minute = key('rate', ARGV[i]), tonumber(ARGV[i + 1])
  local cost = 60 * math.min(tonumber(ARGV[i + 2]), per_minute) / per_minute
  local owed = math.max(0, (tonumber(call('GET', allowance)) or 0) - now) + cost
  local wait = math.max(0, math.floor((owed - 60) * 1000))
  if wait == 0 then call('SET', allowance, string.format('%.6f', now + owed), 'EX', 61) end
  waits[#waits + 1] = wait
end
return waits
