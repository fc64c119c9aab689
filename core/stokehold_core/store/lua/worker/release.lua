-- Hand jobs back without spending a try. ARGV: lease, then for each job: id, the time it is due or ''.

local lease = ARGV[3]
for i = 4, #ARGV, 2 do
  local id = ARGV[i]
  local job, message = load(id), call('HGET', key('held', lease), id)
  if job and message and job.lease == lease then
    hand_back(lease, id, job, message, tonumber(ARGV[i + 1]))
  else
    call('HDEL', key('held', lease), id)
  end
end
return reply(true)
