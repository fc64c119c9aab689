-- ARGV: the client to watch, then for each job: its order (JSON), its message, its body or ''.
-- Replies for each: a verdict, and the job's id or the reason.

local MEMORY_SHARE = 0.8 -- of Redis's limit; the rest is kept for the results of accepted jobs

local client = ARGV[3]
local memory = call('INFO', 'memory')
local used = tonumber(string.match(memory, 'used_memory:(%d+)'))
local limit = tonumber(string.match(memory, '\nmaxmemory:(%d+)')) or 0
if limit == 0 then limit = tonumber(string.match(memory, 'total_system_memory:(%d+)')) or math.huge end

local backlogs = {}

local function refusal(order, bytes)
  local model = order.job.model
  if used + bytes > limit * MEMORY_SHARE then
    return 'Redis is near its memory limit (' .. math.floor(used / 2 ^ 20) .. ' of ' .. math.floor(limit / 2 ^ 20) .. ' MiB)'
  end
  if not backlogs[model] then
    backlogs[model] = 0
    for _, step in ipairs(STEPS) do backlogs[model] = backlogs[model] + lined_up(model, step) end
  end
  if backlogs[model] >= order.max_backlog then
    return 'model ' .. model .. ' has reached its limit of ' .. order.max_backlog .. ' waiting jobs'
  end
  if order.max_tenant_backlog then
    local own = 0
    for _, step in ipairs(STEPS) do own = own + call('LLEN', lane_key(model, step, order.job.tenant)) end
    if own >= order.max_tenant_backlog then
      return 'this tenant has reached its limit of ' .. order.max_tenant_backlog .. ' waiting jobs for model ' .. model
    end
  end
end

local function submit(order, message, body)
  local id, job = order.id, order.job
  if call('EXISTS', key('job', id)) == 1 then return {'repeated', id} end -- its first reply was lost
  local earlier = job.once and call('GET', key('once', job.once))
  if earlier then
    local same = string.sub(earlier, 1, #order.fingerprint) == order.fingerprint
    return {same and 'repeated' or 'conflict', string.sub(earlier, #order.fingerprint + 1)}
  end
  local reason = refusal(order, #message + #body)
  if reason then return {'full', reason} end

  used, backlogs[job.model] = used + #message + #body, backlogs[job.model] + 1
  job.state, job.at, job.attempts = 'queued', now, 0
  if client ~= '' then watch(job, client) end
  if job.once then call('SET', key('once', job.once), order.fingerprint .. id) end
  if order.deadline then
    job.deadline = now + order.deadline
    call('ZADD', key('deadlines'), job.deadline, id)
  end
  if body ~= '' then
    call('SET', key('body', id), body)
    job.has_body = true
  end
  enqueue(job, message)
  save(id, job)
  announce('sent', id, job, {args = '', kwargs = '', routing_key = 'stokehold.' .. job.model})
  return {'accepted', id}
end

local verdicts = {}
for i = 4, #ARGV, 3 do
  verdicts[#verdicts + 1] = submit(cjson.decode(ARGV[i]), ARGV[i + 1], ARGV[i + 2])
end
return reply(verdicts)
