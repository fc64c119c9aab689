-- What models are doing. ARGV: their names.
-- Replies the time, the workers, then for each: waiting, running, [waiting, oldest] by step, its hash, samples.

-- To stay quick, it reads no message of an inbox, which may be of any size, and only a few tenants' queues.
local RECENT_SAMPLES, TENANTS_READ = 6, 8

local function oldest_at(model, step)
  local inbox = queue_key(model, step, DEFAULT_TENANT)
  local _, since = oldest_tenant(model, step, call('ZRANGE', tenants_key(model, step), 0, TENANTS_READ - 1))
  if call('EXISTS', inbox) == 0 then return since end
  return math.min(since, arrival(model, step, popped(model, inbox) + 1))
end

-- Suspects and due messages go first, so they count with the highest step.
local function oldest_set_aside(model)
  local delayed, since = key('delayed', model), now
  if call('ZCOUNT', delayed, '-inf', now) > 0 then -- asked first, because ZRANGE copies the message
    since = tonumber(call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2])
  end
  if call('EXISTS', key('suspects', model)) == 0 then return since end
  return math.min(since, tonumber(call('HGET', key('model', model), 'suspect_since')) or now)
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
  steps[1] = {steps[1][1] + aside, math.max(steps[1][2], now - oldest_set_aside(model))}
  models[#models + 1] = {
    total, running(model), cjson.encode(steps), call('HGETALL', key('model', model)),
    call('LRANGE', key('samples', model), 0, RECENT_SAMPLES - 1),
  }
end
return {tostring(now), call('HVALS', key('workers')), models}
