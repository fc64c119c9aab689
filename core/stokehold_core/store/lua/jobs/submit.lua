-- Admit jobs, record them, and queue their messages.
-- ARGV: the client to notify, '1' if Redis's memory has just been measured,
-- then for each job: its order (JSON), its message, its body or ''.
-- Replies false if the memory must be measured first; else for each: a verdict, and the job's id or the reason.

local NEW_JOBS_UP_TO = 0.95 -- of the limit; the rest is kept for the results of accepted jobs
local FRESH_SECONDS, FRESH_SECONDS_WHEN_SHORT = 1, 0.05

local client = ARGV[3]

local function read_model(name)
  local model = {backlog = 0, registered = call('HEXISTS', key('models'), name) == 1}
  model.closed = call('ZSCORE', key('removed'), name) -- it stays registered until its last job has ended
  model.removed = model.closed and not model.registered
  for _, step in ipairs(STEPS) do model.backlog = model.backlog + waiting_at(name, step) end
  return model
end

-- All that can raise an error comes here, before the first write.
local orders, models, all_bytes = {}, {}, 0
for i = 5, #ARGV, 3 do
  local order = cjson.decode(ARGV[i])
  order.message, order.body = ARGV[i + 1], ARGV[i + 2]
  order.bytes = #order.message + #order.body
  orders[#orders + 1], all_bytes = order, all_bytes + order.bytes
  models[order.job.model] = models[order.job.model] or read_model(order.job.model)
end

local _, limit, measured_at = memory()
local is_fresh = math.abs(now - measured_at) < (is_short(all_bytes) and FRESH_SECONDS_WHEN_SHORT or FRESH_SECONDS)
if ARGV[4] ~= '1' and not (is_fresh and limit < math.huge) then return false end
make_room(all_bytes)

local function why_no_room(order)
  if not is_short(order.bytes) then return end
  local ended, unfinished = held_by(order.job.tenant)
  local used = memory() + order.bytes
  local free = NEW_JOBS_UP_TO * limit - used
  if math.min(used, ended + unfinished + order.bytes) <= HELD_PER_FREE_BYTE * free then return end
  if unfinished + order.bytes <= free then return end -- it may queue a few jobs, which then wait
  return string.format(
    'Redis is near its memory limit (%d of %d MiB); this tenant holds %d MiB in ended jobs and %d MiB in others',
    used / 2 ^ 20, limit / 2 ^ 20, ended / 2 ^ 20, unfinished / 2 ^ 20)
end

local function tenant_backlog(model, tenant)
  local total = 0
  for _, step in ipairs(STEPS) do total = total + waiting_in(model, step, tenant) end
  return total
end

local function refusal(order)
  local model = order.job.model
  if models[model].closed then return 'model ' .. model .. ' is being removed, and takes no new jobs' end
  if models[model].backlog >= order.max_backlog then
    return 'model ' .. model .. ' has reached its limit of ' .. order.max_backlog .. ' waiting jobs'
  end
  if order.max_tenant_backlog and tenant_backlog(model, order.job.tenant) >= order.max_tenant_backlog then
    return 'this tenant has reached its limit of ' .. order.max_tenant_backlog .. ' waiting jobs for model ' .. model
  end
  return why_no_room(order)
end

local UNSUCCESSFUL = {failed = true, cancelled = true, expired = true}

local function submit(order)
  local id, job, model = order.id, order.job, models[order.job.model]
  if call('EXISTS', key('job', id)) == 1 then return {'repeated', id} end -- its first reply was lost
  local earlier = job.once and call('GET', key('once', job.once))
  local earlier_id = earlier and string.sub(earlier, #order.fingerprint + 1)
  local replaced = earlier and order.retry_failed and load(earlier_id)
  if earlier and not (replaced and UNSUCCESSFUL[replaced.state]) then
    local same = string.sub(earlier, 1, #order.fingerprint) == order.fingerprint
    return {same and 'repeated' or 'conflict', earlier_id}
  end
  if model.removed then return {'removed', job.model} end
  local reason = refusal(order)
  if reason then return {'full', reason} end

  -- Redis was wiped. The model is most likely about to be registered again.
  if not model.registered then call('SADD', key('unowned'), job.model) end
  model.backlog = model.backlog + 1
  job.state, job.at, job.attempts, job.bytes = 'queued', now, 0, order.bytes + KEYS_BYTES
  hold(job, job.bytes)
  local watcher = order.watcher or client
  if watcher ~= '' then watch(job, watcher) end
  if replaced then -- or forgetting it would free a key that is now the new job's
    replaced.once = nil
    call('SET', key('job', earlier_id), cjson.encode(replaced), 'KEEPTTL')
  end
  if job.once then call('SET', key('once', job.once), order.fingerprint .. id) end
  if order.deadline then
    job.deadline = now + order.deadline
    call('ZADD', key('deadlines'), job.deadline, id)
  end
  if order.body ~= '' then
    call('SET', key('body', id), order.body)
    job.has_body = true
  end
  enqueue(job, order.message)
  save(id, job)
  send_event('sent', id, job, {args = '', kwargs = '', routing_key = 'stokehold.' .. job.model})
  return {'accepted', id}
end

local verdicts = {}
for i, order in ipairs(orders) do verdicts[i] = submit(order) end
return reply(verdicts)
