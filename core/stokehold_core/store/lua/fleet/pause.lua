-- ARGV: model; 'paused', or 'drained:' and a worker's name; '1' to set that or '0' to clear it.
-- Replies whether that is a change.

local model, flag = ARGV[3], ARGV[4]
if ARGV[5] == '1' then return call('HSETNX', key('model', model), flag, now) end
models_to_wake[model] = true
return reply(call('HDEL', key('model', model), flag))
