-- Record a try. ARGV: the job, the seconds until the next try or '' if there is none.

local id, pause = ARGV[3], tonumber(ARGV[4])
local stored = call('GET', key('webhook', id))
if not stored then return false end

local delivery = cjson.decode(stored)
if pause then
  delivery.tries = delivery.tries + 1
  call('SET', key('webhook', id), cjson.encode(delivery), 'KEEPTTL')
  call('ZADD', key('receiver', delivery.receiver), 'XX', now + pause, id)
else
  call('DEL', key('webhook', id))
  call('ZREM', key('receiver', delivery.receiver), id)
end
return true
