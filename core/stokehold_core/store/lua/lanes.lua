-- Where messages wait: a lane for each model, priority step and tenant.

-- The job id in a message, and its headers unless our own client wrote it.
local function identify(message)
  local id = string.match(message, '^{"stokehold":%d+,"headers":{"id":"([%w-]+)"')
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

local function popped(model, lane) return tonumber(call('HGET', key('popped', model), lane)) or 0 end

-- A newcomer goes just after whoever is due, so a stream of newcomers cannot starve anyone.
local function join_turns(model, step, tenant)
  local turns = key('turns', model, step)
  local due = call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2]
  call('ZADD', turns, 'NX', due and due + 0.5 or 0, tenant)
end

-- The caller saves the record.
local function enqueue(job, message, at_front)
  local lane = lane_key(job.model, job.step, job.tenant)
  local length = call(at_front and 'RPUSH' or 'LPUSH', lane, message)
  if at_front then
    job.ticket = call('HINCRBY', key('popped', job.model), lane, -1) + 1
  else
    job.ticket = popped(job.model, lane) + length
  end
  job.message_waits = 'lane'
  if is_final(job) then count(job.model, 'ended:' .. job.step) end
  if job.tenant ~= DEFAULT_TENANT then
    count(job.model, 'in_lanes:' .. job.step)
    if length == 1 then
      join_turns(job.model, job.step, job.tenant)
      bells[job.model] = true
    end
  end
end

-- The oldest message of a lane, and whether more are behind it.
local function dequeue(model, step, tenant)
  local lane = lane_key(model, step, tenant)
  local message = call('RPOP', lane)
  local more = message and call('LLEN', lane) > 0
  if message and tenant ~= DEFAULT_TENANT then count(model, 'in_lanes:' .. step, -1) end
  if more then
    call('HINCRBY', key('popped', model), lane, 1)
  else
    call('HDEL', key('popped', model), lane)
    call('ZREM', key('turns', model, step), tenant)
  end
  return message, more
end

-- Note that a job's message no longer waits. The caller saves the record.
local function leave_queue(job)
  if is_final(job) and job.message_waits == 'lane' then count(job.model, 'ended:' .. job.step, -1) end
  job.message_waits, job.ticket = nil, nil
end

-- Messages in the lanes of one step, counting those whose job has ended.
local function lined_up(model, step)
  return call('LLEN', lane_key(model, step, DEFAULT_TENANT)) + counted(model, 'in_lanes:' .. step)
end

local function waiting_at(model, step)
  return math.max(0, lined_up(model, step) - math.max(0, counted(model, 'ended:' .. step)))
end

local function waiting(model)
  local total = call('LLEN', key('suspects', model))
  total = total + call('ZCOUNT', key('delayed', model), '-inf', now)
  for _, step in ipairs(STEPS) do total = total + waiting_at(model, step) end
  return total
end

local function running(model)
  local total = 0
  for _, lease in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
    if string.match(lease, '^[^|]*') == model then total = total + call('HLEN', key('held', lease)) end
  end
  return total
end

-- Reports look at no more lanes than this, to stay quick.
local MAX_LANES_READ = 1000

local function tenants_at(model, step)
  local tenants = {DEFAULT_TENANT}
  for _, tenant in ipairs(call('ZRANGE', key('turns', model, step), 0, MAX_LANES_READ)) do
    if tenant ~= DEFAULT_TENANT then tenants[#tenants + 1] = tenant end
  end
  return tenants
end

-- A plain producer's message carries no time, so upkeep notes when the inbox reached each length.
local function arrival(model, step, ticket)
  local seen = call('ZRANGE', key('arrivals', model, step), ticket, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  return tonumber(seen) or now
end
