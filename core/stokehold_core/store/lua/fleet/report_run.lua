-- Record a bulk run's progress. It may write when Redis is full, or a run that waits would seem lost.
-- ARGV: its id, its tenant, its record, its stop key, seconds to keep it, the most runs to keep for a tenant.
-- Replies whether it is asked to stop.

local id, tenant, seconds, most = ARGV[3], ARGV[4], tonumber(ARGV[7]), tonumber(ARGV[8])
local runs = key('runs', tenant)

call('SET', key('run', id), ARGV[5], 'EX', seconds)
for index, member in pairs({[runs] = id, [key('run-tenants')] = tenant}) do
  call('ZADD', index, string.format('%.6f', now), member)
  call('ZREMRANGEBYSCORE', index, '-inf', now - seconds)
  call('EXPIRE', index, seconds)
end
if call('ZCARD', runs) > most then call('DEL', key('run', call('ZPOPMIN', runs)[1])) end
return call('EXISTS', ARGV[6])
