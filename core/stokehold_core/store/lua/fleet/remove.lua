-- One step of removing a model: refuse its new jobs, and cancel some of those that wait.
-- ARGV: the model, seconds to keep the outcomes of plain producers' jobs.
-- Replies false if there is no such model or queue; else the jobs cancelled, and whether more wait.

local MAX_MESSAGES, MAX_BYTES = 256, 2 ^ 24 -- for one step, so that Redis answers others

local model, ttl = ARGV[3], tonumber(ARGV[4])
local cancelled, messages, bytes = 0, 0, 0

local function next_message()
  local message = call('RPOP', key('suspects', model)) or call('ZPOPMIN', key('delayed', model))[1]
  if message then return message, 0 end
  for _, step in ipairs(STEPS) do
    while not message and call('EXISTS', tenants_key(model, step)) == 1 do
      message = dequeue(model, step, call('ZRANGE', tenants_key(model, step), 0, 0)[1])
    end
    message = message or dequeue(model, step, DEFAULT_TENANT)
    if message then return message, step end
  end
end

local function cancel(message, step)
  local id, headers = identify(message)
  local job = id and load(id)
  if not job and headers then job = plain_record(model, step, headers, ttl, now) end
  if not job or job.lease then return end
  leave_queue(job)
  local had_ended = has_ended(id, job)
  if job.plain then call('HSET', key('removed-canvases'), id, (had_ended and 'earlier ' or 'removal ') .. message) end
  if not had_ended then
    store_failure(id, job, 'cancelled', 'the job was cancelled, because model ' .. model .. ' was removed')
    cancelled = cancelled + 1
  end
  save(id, job)
end

for _, lease in ipairs(leases_of(model)) do end_lease(lease) end
local was_registered = call('HDEL', key('models'), model) == 1

local more = true
while more and messages < MAX_MESSAGES and bytes < MAX_BYTES do
  local message, step = next_message()
  if message then
    cancel(message, step)
    messages, bytes = messages + 1, bytes + #message
  else
    more = false
  end
end
reply()
if not was_registered and messages == 0 then return false end

call('ZREM', key('registered'), model)
call('ZADD', key('removed'), string.format('%.6f', now), model)
if more then
  call('SADD', key('unowned'), model) -- so that the rest is seen, if the caller is stopped
else
  for _, name in ipairs({'model', 'samples', 'popped', 'ended', 'untrimmed', 'unreadable', 'quarantine', 'history'}) do
    call('UNLINK', key(name, model))
  end
  for _, step in ipairs(STEPS) do call('UNLINK', key('arrivals', model, step)) end
end
return {cancelled, more and 1 or 0}
