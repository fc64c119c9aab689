-- Where messages wait: a queue for each model, priority step and tenant.
-- A ticket is a message's number in its queue. Its place is its ticket minus the messages popped so far.

-- Stands in for a message that was taken out of turn, so that those behind it keep their tickets.
local TAKEN = '{"stokehold":1,"headers":{"id":"taken"}}'

-- The job id in a message that our own client wrote, with no need to parse it.
local function own_id(message) return string.match(message, '^{"stokehold":%d+,"headers":{"id":"([%w-]+)"') end

-- The job id in any message, and its headers unless our own client wrote it.
local function identify(message)
  local id = own_id(message)
  if id then return id end
  local readable, decoded = pcall(cjson.decode, message)
  if not readable then -- Python writes half a surrogate pair, in a prompt's repr, which cjson refuses
    readable, decoded = pcall(cjson.decode, (string.gsub(message, '\\u[dD][89a-fA-F]', '\\u00')))
  end
  local headers = readable and type(decoded) == 'table' and decoded.headers
  if type(headers) == 'table' and type(headers.id) == 'string' and #headers.id > 0 and #headers.id <= 256 then
    return headers.id, headers
  end
end

-- A plain Celery producer stores no record, so its job gets one when its message is first taken.
local function plain_record(model, step, headers, ttl, at)
  local task = type(headers.task) == 'string' and string.match(headers.task, '^[%w_.]+$')
  local tenant = headers.stokehold_tenant
  local has_tenant = type(tenant) == 'string' and #tenant <= 256 and string.match(tenant, '^[ -~]+$')
  return {
    plain = true, model = model, task = task and string.sub(task, 1, 100) or 'unknown',
    tenant = has_tenant and tenant or DEFAULT_TENANT,
    step = step, ttl = ttl, state = 'queued', attempts = 0, at = at,
  }
end

-- The message of an ended job stays until it reaches the head of its queue, but does not count as waiting.
local function count_ended(job, amount)
  local ended, queue = key('ended', job.model), job.step .. ':' .. (job.in_inbox and DEFAULT_TENANT or job.tenant)
  count(job.model, 'ended:' .. job.step, amount)
  if call('HINCRBY', ended, queue, amount) <= 0 then call('HDEL', ended, queue) end
  if amount > 0 then call('SADD', key('untrimmed', job.model), queue) end
end

-- Record that the inbox had given out this ticket by this time.
local function note_arrival(model, step, ticket, time)
  call('ZADD', key('arrivals', model, step), 'GT', ticket, string.format('%.3f', math.floor(time * 1000) / 1000))
end

local function popped(model, queue) return tonumber(call('HGET', key('popped', model), queue)) or 0 end

local function note_arrivals(model, step)
  local inbox, arrivals = queue_key(model, step, DEFAULT_TENANT), key('arrivals', model, step)
  local taken, length = popped(model, inbox), call('LLEN', inbox)
  call('ZREMRANGEBYSCORE', arrivals, '-inf', length == 0 and '+inf' or taken)
  if length > 0 and call('ZCOUNT', arrivals, taken + length, '+inf') == 0 then
    note_arrival(model, step, taken + length, now)
  end
end

-- A new tenant starts just after the one that is next, so a stream of new tenants cannot starve anyone.
local function join_round_robin(model, step, tenant)
  local tenants = tenants_key(model, step)
  local lowest_virtual_time = call('ZRANGE', tenants, 0, 0, 'WITHSCORES')[2]
  call('ZADD', tenants, 'NX', lowest_virtual_time and lowest_virtual_time + 0.5 or 0, tenant)
end

-- The caller saves the record.
local function enqueue(job, message, at_front)
  local queue = queue_key(job.model, job.step, job.tenant)
  local length = call(at_front and 'RPUSH' or 'LPUSH', queue, message)
  if at_front then
    job.ticket = call('HINCRBY', key('popped', job.model), queue, -1) + 1
  else
    job.ticket = popped(job.model, queue) + length
  end
  job.message_waits = 'lane'
  if is_final(job) then count_ended(job, 1) end
  if job.tenant ~= DEFAULT_TENANT then
    count(job.model, 'in_lanes:' .. job.step)
    if length == 1 then
      join_round_robin(job.model, job.step, job.tenant)
      models_to_wake[job.model] = true
    end
  elseif at_front or length == 1 then
    note_arrival(job.model, job.step, job.ticket, job.at)
  end
end

-- The oldest message of a queue, and whether more are behind it.
local function dequeue(model, step, tenant)
  local queue = queue_key(model, step, tenant)
  local message = call('RPOP', queue)
  local more = message and call('LLEN', queue) > 0
  if message and tenant ~= DEFAULT_TENANT then count(model, 'in_lanes:' .. step, -1) end
  if message == TAKEN then count_ended({model = model, step = step, tenant = tenant}, -1) end
  if more then
    call('HINCRBY', key('popped', model), queue, 1)
  else
    call('HDEL', key('popped', model), queue)
    call('ZREM', tenants_key(model, step), tenant)
  end
  return message, more
end

-- Note that a job's message no longer waits. The caller saves the record.
local function leave_queue(job)
  if is_final(job) and job.message_waits == 'lane' then count_ended(job, -1) end
  job.message_waits, job.ticket, job.in_inbox = nil, nil, nil
end

-- Messages in the queues of one step, counting those whose job has ended.
local function messages_at(model, step)
  return call('LLEN', queue_key(model, step, DEFAULT_TENANT)) + counted(model, 'in_lanes:' .. step)
end

local function waiting_at(model, step)
  local messages = messages_at(model, step)
  local ended = messages > 0 and math.max(0, counted(model, 'ended:' .. step)) or 0
  return math.max(0, messages - ended)
end

local function waiting_in(model, step, tenant)
  local length = call('LLEN', queue_key(model, step, tenant))
  local ended = length > 0 and tonumber(call('HGET', key('ended', model), step .. ':' .. tenant)) or 0
  return math.max(0, length - ended)
end

local function waiting(model)
  local total = call('LLEN', key('suspects', model))
  total = total + call('ZCOUNT', key('delayed', model), '-inf', now)
  for _, step in ipairs(STEPS) do total = total + waiting_at(model, step) end
  return total
end

local function leases_of(model)
  local leases = {}
  for _, lease in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
    if string.match(lease, '^[^|]*') == model then leases[#leases + 1] = lease end
  end
  return leases
end

local function running(model)
  local total = 0
  for _, lease in ipairs(leases_of(model)) do total = total + call('HLEN', key('held', lease)) end
  return total
end

-- When the first job of a named tenant's queue was submitted.
local function first_submitted(model, step, tenant)
  local head = tenant ~= DEFAULT_TENANT and call('LINDEX', queue_key(model, step, tenant), -1)
  local id = head and own_id(head)
  local job = id and load(id)
  return job and job.at
end

-- The tenant whose first job has waited longest, and since when. It compares `tenants` and upkeep's last choice.
local function oldest_tenant(model, step, tenants)
  local oldest, since = nil, now
  tenants[#tenants + 1] = call('HGET', key('model', model), 'oldest_tenant:' .. step) or nil
  for _, tenant in ipairs(tenants) do
    local at = first_submitted(model, step, tenant)
    if at and at < since then oldest, since = tenant, at end
  end
  return oldest, since
end

-- When a message came to the inbox. A plain producer's carries no time, and may be too large to read.
local function arrival(model, step, ticket)
  local seen = call('ZRANGE', key('arrivals', model, step), ticket, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  return tonumber(seen) or now
end
