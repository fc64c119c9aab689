-- End leases. ARGV: their common prefix, and who died: 'engine', 'worker' or ''. Replies the jobs handed back.

local prefix, returned = ARGV[3], 0
for _, lease in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
  if string.sub(lease, 1, #prefix) == prefix then
    returned = returned + end_lease(lease, ARGV[4] ~= '' and ARGV[4])
  end
end
return reply(returned)
