-- ARGV: lease, its length in seconds, '1' to open it.
-- Replies false if the lease is lost; else how many leases its model has.

local lease = ARGV[3]
if ARGV[5] ~= '1' and not call('ZSCORE', key('leases'), lease) then return false end
call('ZADD', key('leases'), now + ARGV[4], lease)
return #leases_of(string.match(lease, '^[^|]*'))
