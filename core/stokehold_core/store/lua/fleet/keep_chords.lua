-- Celery lets the count of a chord's parts expire with `result_expires`, and the body then never runs.
-- No message says how long its chord has left, so each call searches some more keys for unfinished chords.
-- ARGV: seconds to keep each, then the endings of a chord's keys.

local KEYS_SEARCHED = 1000
-- An expiry at midnight marks a chord that was kept before, so that one which is abandoned does go.
local midnight = (math.floor((now + ARGV[3]) / DAY) + 1) * DAY

local cursor = call('GET', key('chord-scan')) or '0'
local page = call('SCAN', cursor, 'MATCH', 'celery-taskset-meta-*.s', 'COUNT', KEYS_SEARCHED)
if tostring(page[1]) ~= cursor then call('SET', key('chord-scan'), page[1]) end
for _, size in ipairs(page[2]) do
  if call('PEXPIRETIME', size) % (1000 * DAY) ~= 0 then
    for i = 4, #ARGV do call('EXPIREAT', string.sub(size, 1, -3) .. ARGV[i], midnight, 'GT') end
  end
end
return true
