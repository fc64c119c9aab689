-- Take messages and lease them, in one step.
-- ARGV: lease, seconds to keep results, room for interactive requests, room for bulk ones,
-- then the tenants to pass over, since their results wait for room in Redis.
-- Replies: false if the lease is lost; else the steps found empty, the number held, ids to stop,
-- the claims, and the number of messages popped.

local MAX_POPS, MAX_BYTES = 512, 2 ^ 24 -- for one call, so that Redis answers others
local MAX_UNREADABLE, UNREADABLE_BYTES = 100, 4096
local QUARANTINE_SECONDS = 10
local AWAITED_READ = 8
local BULK = 9

local lease, ttl = ARGV[3], tonumber(ARGV[4])
local room, bulk_room = tonumber(ARGV[5]), tonumber(ARGV[6])
local model, worker = string.match(lease, '^([^|]*)|(.*)|')
if not call('ZSCORE', key('leases'), lease) then return false end

local claims, pops, bytes = {}, 0, 0
local held_back, is_held_back = {unpack(ARGV, 7)}, {}
for _, tenant in ipairs(held_back) do is_held_back[tenant] = true end

-- Returns the number of requests taken on.
local function take(message, step, ticket)
  pops, bytes = pops + 1, bytes + #message
  local id, headers = identify(message)
  if not id then
    call('LPUSH', key('unreadable', model), string.sub(message, 1, UNREADABLE_BYTES))
    call('LTRIM', key('unreadable', model), 0, MAX_UNREADABLE - 1)
    count(model, 'unreadable')
    return 0
  end
  local job = load(id)
  if job and job.lease then return 0 end -- a second copy of a message that is held
  if job and is_final(job) and not job.message_waits then
    if not headers or call('EXISTS', outcome_key(id)) == 1 then return 0 end -- a second copy, too late
    job = nil -- the producer forgot the result and uses the id again
  end
  if not job then
    if not headers then return 0 end
    job = plain_record(model, step, headers, ttl, arrival(model, step, ticket))
    if call('DEL', key('revoked', id)) == 1 and not has_ended(id, job) then
      store_failure(id, job, 'cancelled', 'the job was revoked')
    end
  end
  leave_queue(job)
  if not has_ended(id, job) and job.deadline and job.deadline <= now then
    store_failure(id, job, 'expired', DEADLINE_PASSED)
  end
  if is_final(job) and not job.plain then
    save(id, job)
    return 0
  end

  call('HSET', key('held', lease), id, message)
  job.lease = lease
  if not is_final(job) then
    job.state, job.worker, job.started, job.attempts = 'running', worker, now, job.attempts + 1
    job.attempt = string.format('%x%05x', clock[1], clock[2])
    if job.streams then call('DEL', key('stream', id)) end
    call('SET', outcome_key(id), STARTED .. cjson.encode(worker) .. '},"task_id":' .. cjson.encode(id) .. '}')
    send_event('received', id, job, {
      args = '', kwargs = '', retries = job.attempts - 1, routing_key = 'stokehold.' .. model,
    })
    send_event('started', id, job, {})
  end
  save(id, job)
  local body = job.has_body and call('GET', key('body', id)) or ''
  bytes = bytes + #body
  claims[#claims + 1] = {id, cjson.encode(job), message, body}
  if is_final(job) then return 0 end
  -- A plain message does not say how many requests it holds. Guess high: the worker asks again.
  return job.size or math.max(1, math.floor((#message - 1024) / 32))
end

local function release_due()
  for _, message in ipairs(call('ZRANGE', key('delayed', model), '-inf', now, 'BYSCORE', 'LIMIT', 0, MAX_POPS)) do
    local id = identify(message)
    local job = load(id)
    call('ZREM', key('delayed', model), message)
    if job then
      job.at = now
      enqueue(job, message)
      save(id, job)
    end
  end
end

-- One worker at a time runs suspects, in small groups and with nothing else. True while that is this worker.
local function quarantined()
  local suspects, quarantine = key('suspects', model), key('quarantine', model)
  local owner, any = call('GET', quarantine), call('LLEN', suspects) > 0
  if owner ~= worker and (owner or not any) then return false end
  local busy = call('HLEN', key('held', lease)) > 0
  if not any and not busy then
    call('DEL', quarantine)
    return false
  end
  call('SET', quarantine, worker, 'EX', QUARANTINE_SECONDS)
  if not busy then
    local first = load(identify(call('LINDEX', suspects, -1)))
    for _, message in ipairs(call('RPOP', suspects, first and first.company or 1)) do take(message, 0, 0) end
  end
  return true
end

-- Take a job that a caller waits for from the middle of a queue that is passed over.
local function take_awaited(tenant)
  for _, id in ipairs(call('SRANDMEMBER', key('awaited', tenant), AWAITED_READ)) do
    local job = load(id)
    if job and job.model == model and job.state == 'queued' and job.message_waits == 'lane' then
      local queue = queue_key(model, job.step, tenant)
      local index = popped(model, queue) - job.ticket
      local message = call('LINDEX', queue, index)
      if message and identify(message) == id and take_pass(tenant, id, 0) then
        call('LSET', queue, index, TAKEN)
        count_ended(job, 1)
        return take(message, job.step, job.ticket)
      end
    end
  end
end

-- A tenant that is passed over keeps up with the virtual time, so that waiting earns it no credit.
local function next_tenant(tenants)
  local first = call('ZRANGE', tenants, 0, #held_back, 'WITHSCORES')
  for i = 1, #first, 2 do
    if not is_held_back[first[i]] then
      for passed = 1, i - 2, 2 do call('ZADD', tenants, first[i + 1], first[passed]) end
      return first[i]
    end
  end
end

-- Serve one step's tenants round-robin, lowest virtual time first. True if the step is then empty.
local function drain(step)
  local tenants, inbox = tenants_key(model, step), queue_key(model, step, DEFAULT_TENANT)
  local shared, in_inbox = call('EXISTS', tenants) == 1, call('EXISTS', inbox) == 1
  in_inbox = in_inbox and not is_held_back[DEFAULT_TENANT]
  if not shared and not in_inbox then return true end
  if shared and in_inbox then join_round_robin(model, step, DEFAULT_TENANT) end
  local ticket = popped(model, inbox)
  while (step == BULK and bulk_room or room) > 0 and pops < MAX_POPS and bytes < MAX_BYTES do
    local tenant = not shared and DEFAULT_TENANT or next_tenant(tenants)
    if not tenant then return true end
    local message, more = dequeue(model, step, tenant)
    if tenant == DEFAULT_TENANT then ticket = ticket + 1 end
    local size = message and take(message, step, ticket) or 0
    room, bulk_room = room - size, bulk_room - size
    if more and shared then call('ZINCRBY', tenants, size, tenant) end
    if not more then
      if tenant == DEFAULT_TENANT then call('DEL', key('arrivals', model, step)) end
      if call('EXISTS', tenants) == 0 then return true end
    end
  end
  return false
end

local function is_paused()
  local flags = call('HMGET', key('model', model), 'paused', 'drained:' .. worker)
  return flags[1] or flags[2]
end

local empty_steps = 0
if room > 0 and not is_paused() then
  release_due()
  if not quarantined() then
    for _, tenant in ipairs(held_back) do take_awaited(tenant) end
    for _, step in ipairs(STEPS) do
      if not drain(step) then break end
      empty_steps = empty_steps + 1
    end
  end
end
return reply({empty_steps, call('HLEN', key('held', lease)), call('SMEMBERS', key('stop', lease)), claims, pops})
