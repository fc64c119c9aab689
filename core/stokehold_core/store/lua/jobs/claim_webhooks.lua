-- Line up the webhooks of ended jobs by receiver, so that a slow one delays only its own, and take those due.
-- ARGV: tries in flight by receiver (JSON), the most in flight to one, seconds to hold each,
-- seconds to keep one at all, the most that may wait for one receiver.
-- Replies the deliveries (JSON), how many were dropped, and whether more jobs wait to be lined up.

local BATCH = 500

local in_flight, per_receiver, hold = cjson.decode(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local keep, max_pending = ARGV[6], tonumber(ARGV[7])
local dropped = 0

local function failure(id)
  local readable, outcome = pcall(cjson.decode, call('GET', outcome_key(id)))
  return readable and outcome.error or nil
end

-- The delivery is a copy, because its retries may outlast the job's record.
local function line_up(id, ended_at, job)
  local receiver = string.lower(string.match(job.webhook, '^[^/]*//[^/?#]*') or '')
  call('SET', key('webhook', id), cjson.encode({
    id = id, url = job.webhook, receiver = receiver, ended_at = ended_at, tries = 0,
    state = job.state, model = job.model, task = job.task, tenant = job.tenant, error = job.code and failure(id),
    metadata = job.metadata,
  }), 'EX', keep)
  local line = key('receiver', receiver)
  if call('ZCARD', line) >= max_pending then
    -- The one due last is the one that has failed most.
    call('DEL', key('webhook', call('ZPOPMAX', line)[1]))
    dropped = dropped + 1
  end
  call('ZADD', line, ended_at, id)
  call('EXPIRE', line, keep)
  call('SADD', key('receivers'), receiver)
end

local ended = call('ZPOPMIN', key('webhooks'), BATCH)
for i = 1, #ended, 2 do
  local job = load(ended[i])
  if job and job.webhook then line_up(ended[i], tonumber(ended[i + 1]), job) else dropped = dropped + 1 end
end

local deliveries = {}
for _, receiver in ipairs(call('SMEMBERS', key('receivers'))) do
  local line, room = key('receiver', receiver), per_receiver - (in_flight[receiver] or 0)
  for _, id in ipairs(call('ZRANGE', line, '-inf', now, 'BYSCORE', 'LIMIT', 0, room)) do
    local delivery = call('GET', key('webhook', id))
    if delivery then
      call('ZADD', line, now + hold, id) -- due again, if its sender is killed
      deliveries[#deliveries + 1] = delivery
    else
      call('ZREM', line, id)
      dropped = dropped + 1
    end
  end
  if call('EXISTS', line) == 0 then call('SREM', key('receivers'), receiver) end
end
return {deliveries, dropped, #ended == 2 * BATCH and 1 or 0}
