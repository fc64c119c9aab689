-- Pass new deltas to the clients that watch them, ahead of append.lua. Its cost does not grow with the streams.
-- ARGV: lease, then for each client: its name, a list of notifications.
-- Replies: the jobs that have a new reader.

local lease = ARGV[3]
if not call('ZSCORE', key('leases'), lease) then return {} end
for i = 4, #ARGV, 2 do call('PUBLISH', key('client', ARGV[i]), ARGV[i + 1]) end
local joined = call('SMEMBERS', key('joined', lease))
call('DEL', key('joined', lease))
return joined
