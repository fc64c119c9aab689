-- Record Redis's memory, and free some if it is short.
-- ARGV: the bytes used, less `written` as it stood just before; the limit, or '' where Redis does not tell.
-- Replies false unless it is short; else the bytes used, and the tenants whose jobs wait for room.

call('HSET', MEMORY, 'base', ARGV[3], 'limit', ARGV[4], 'at', now)
make_room(0)
return reply(is_short(0) and {(memory()), call('ZRANGE', key('held-back'), now, '+inf', 'BYSCORE', 'LIMIT', 0, 10)})
