-- Store the deltas of running jobs.
-- ARGV: lease, then for each job: id, bytes before these, deltas before these, the deltas.
-- Replies for each job: its watchers, or false if it must start again.

local lease, watchers = ARGV[3], {}
for i = 4, #ARGV, 4 do
  local id = ARGV[i]
  local job = load(id)
  if not job or job.lease ~= lease then
    watchers[#watchers + 1] = {}
  else
    local had_stream = job.streams
    watchers[#watchers + 1] = store_deltas(id, job, ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]) and (job.watchers or {})
    if not had_stream then save(id, job) end
  end
end
return reply(watchers)
