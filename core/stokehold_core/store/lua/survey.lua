-- What models are doing. ARGV: their names.
-- Replies the time, the workers, then for each: waiting, running, [waiting, oldest] by step, its hash, samples.

local RECENT_SAMPLES = 6

local function oldest_at(model, step)
  local oldest = now
  for _, tenant in ipairs(tenants_at(model, step)) do
    local lane = lane_key(model, step, tenant)
    local head = call('LINDEX', lane, -1)
    local id = head and identify(head)
    local job = id and load(id)
    if head then oldest = math.min(oldest, job and job.at or arrival(model, step, popped(model, lane) + 1)) end
  end
  return oldest
end

-- Suspects and due messages go first, so they count with the highest step.
local function oldest_aside(model)
  local suspect = call('LINDEX', key('suspects', model), -1)
  local job = suspect and load(identify(suspect))
  local due = tonumber(call('ZRANGE', key('delayed', model), 0, 0, 'WITHSCORES')[2])
  return math.min(now, job and job.at or now, due or now)
end

local models = {}
for i = 3, #ARGV do
  local model, steps = ARGV[i], {}
  local total = waiting(model)
  local aside = total
  for _, step in ipairs(STEPS) do
    local here = waiting_at(model, step)
    steps[#steps + 1] = {here, here > 0 and now - oldest_at(model, step) or 0}
    aside = aside - here
  end
  steps[1] = {steps[1][1] + aside, math.max(steps[1][2], now - oldest_aside(model))}
  models[#models + 1] = {
    total, running(model), cjson.encode(steps), call('HGETALL', key('model', model)),
    call('LRANGE', key('samples', model), 0, RECENT_SAMPLES - 1),
  }
end
return {tostring(now), call('HVALS', key('workers')), models}
