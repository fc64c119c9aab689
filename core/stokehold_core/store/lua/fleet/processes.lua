-- The running supervisors and gateways, and the requests of `stokehold apply` to them.
-- ARGV: 'list'; or 'check in' or 'ask', a process's name, its status or the request, seconds that this stands.

local action, name, value, seconds = ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local processes = key('processes')

if action == 'ask' then return call('SET', key('reload', name), value, 'EX', seconds) end

local is_new = false
if action == 'check in' then
  is_new = call('HSET', processes, name, string.format('%.3f ', now + seconds) .. value) == 1
  call('EXPIRE', processes, seconds)
end

-- Each new process also clears away those that have died, so the hash cannot grow without end.
local running = {}
local entries = (is_new or action == 'list') and call('HGETALL', processes) or {}
for i = 1, #entries, 2 do
  local stands_until, status = string.match(entries[i + 1], '^(%S+) (.*)')
  if (tonumber(stands_until) or 0) > now then running[#running + 1] = status else call('HDEL', processes, entries[i]) end
end
if action == 'list' then return running end
return call('GET', key('reload', name))
