-- Chores that must go on with no worker up. Safe to run anywhere, by any number of callers.
-- ARGV: the longest lease in seconds. Replies the jobs handed back, or false if another caller just ran.

local MIN_INTERVAL, OUTAGE_SECONDS = 0.4, 1.2
local BATCH = 1000 -- jobs to expire
local MAX_TRIMMED = 50 -- messages; it is in no hurry, since workers drop them too
local TENANTS_READ = 32
local SAMPLE_SECONDS, MAX_SAMPLES = 5, 720

local gap = now - (tonumber(call('GET', key('clock'))) or 0)
if gap >= 0 and gap < MIN_INTERVAL then return false end
call('SET', key('clock'), string.format('%.3f', now))

local function return_lapsed()
  local returned = 0
  if gap > OUTAGE_SECONDS then
    -- Nobody could renew while Redis was away, so that time does not count. Granting a whole new lease
    -- instead would let a Redis that keeps stalling keep a dead worker's jobs for ever.
    local leases = call('ZRANGE', key('leases'), 0, -1, 'WITHSCORES')
    for i = 1, #leases, 2 do
      call('ZADD', key('leases'), 'GT', math.min(leases[i + 1] + gap - MIN_INTERVAL, now + ARGV[3]), leases[i])
    end
  end
  for _, lease in ipairs(call('ZRANGE', key('leases'), '-inf', now, 'BYSCORE')) do
    returned = returned + end_lease(lease, 'worker')
  end
  return returned
end

local function expire_overdue()
  local overdue = call('ZRANGE', key('deadlines'), '-inf', now, 'BYSCORE', 'LIMIT', 0, BATCH)
  for _, id in ipairs(overdue) do
    local job = load(id)
    if job then interrupt(id, job, 'expired', DEADLINE_PASSED) end
    call('ZREM', key('deadlines'), id)
  end
end

local function drop_silent_workers()
  local workers = call('HGETALL', key('workers'))
  for i = 1, #workers, 2 do
    local stands_until, status = string.match(workers[i + 1], '^(%S+) (.*)')
    if tonumber(stands_until) < now then
      local worker = cjson.decode(status)
      call('HDEL', key('workers'), workers[i])
      if worker.state ~= 'failed' and call('HEXISTS', key('models'), worker.model) == 1 then
        call('HSET', key('model', worker.model), 'vanished', workers[i + 1])
      end
    end
  end
end

local function forget_expired_reads()
  for _ = 1, 4 * BATCH do
    local id = call('LINDEX', key('read'), 0)
    if not id or call('EXISTS', outcome_key(id)) == 1 then return end
    call('LPOP', key('read'))
  end
end

-- Drop the messages of ended jobs from the head of a queue, up to `limit`. Returns how many.
local function trim(model, step, tenant, limit)
  for dropped = 0, limit - 1 do
    local head = call('LINDEX', queue_key(model, step, tenant), -1)
    local id = head and own_id(head)
    local job = id and load(id)
    if not job or job.plain or not is_final(job) then return dropped end
    dequeue(model, step, tenant)
    leave_queue(job)
    save(id, job)
  end
  return limit
end

local function trim_queues(model)
  local untrimmed, budget = key('untrimmed', model), MAX_TRIMMED
  for _, queue in ipairs(call('SRANDMEMBER', untrimmed, TENANTS_READ)) do
    local step, tenant = string.match(queue, '^(%d):(.*)')
    budget = budget - trim(model, tonumber(step), tenant, budget)
    if budget == 0 then return end
    call('SREM', untrimmed, queue)
  end
end

-- `celery purge` empties an inbox without updating these counts.
local function reset_ended_counts(model, step)
  if messages_at(model, step) > 0 then return end
  count(model, 'ended:' .. step, -counted(model, 'ended:' .. step))
  call('HDEL', key('ended', model), step .. ':' .. DEFAULT_TENANT)
end

-- Survey cannot read every tenant's queue. So each round compares some more with the oldest yet found.
local function note_oldest_tenant(model, step)
  local tenants = tenants_key(model, step)
  if call('ZCARD', tenants) < 2 then return end
  local tenant = oldest_tenant(model, step, call('ZRANDMEMBER', tenants, TENANTS_READ))
  if tenant then call('HSET', key('model', model), 'oldest_tenant:' .. step, tenant) end
end

local function sample(model)
  local samples = key('samples', model)
  local last = call('LINDEX', samples, 0)
  if last and math.abs(now - cjson.decode(last).time) < SAMPLE_SECONDS then return end
  local written = counted(model, 'completion_tokens')
  call('LPUSH', samples, cjson.encode({
    time = now, waiting = waiting(model), running = running(model),
    tasks = counted(model, 'succeeded') + counted(model, 'failed'),
    tokens = written > 0 and written or counted(model, 'prompt_tokens'),
  }))
  call('LTRIM', samples, 0, MAX_SAMPLES - 1)
end

local returned = return_lapsed()
expire_overdue()
drop_silent_workers()
forget_expired_reads()
for _, model in ipairs(call('HKEYS', key('models'))) do
  local owner = call('GET', key('quarantine', model))
  if owner and call('HEXISTS', key('workers'), owner) == 0 then call('DEL', key('quarantine', model)) end
  trim_queues(model)
  for _, step in ipairs(STEPS) do
    reset_ended_counts(model, step)
    note_arrivals(model, step)
    note_oldest_tenant(model, step)
  end
  sample(model)
end
return reply(returned)
