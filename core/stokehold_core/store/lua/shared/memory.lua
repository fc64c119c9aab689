-- How Redis's memory is shared. Hosted services forbid INFO in scripts, so measure.lua is told what is used,
-- and until its next call the scripts count what they write.
--
-- A tenant may hold a multiple of what is still free. So one tenant alone stops at about 80% of the limit,
-- and there is always something left for a tenant that holds less.

local HELD_PER_FREE_BYTE = 4
-- Shares of the limit. Below SHORT_FROM no tenant can be over its share, so nothing need be checked.
local DROP_FROM, SHORT_FROM, SECOND_PASS_UP_TO = 0.7, 0.75, 0.9
local KEYS_BYTES = 500 -- what an ended job takes beside its outcome
local MAX_DROPPED = 1000 -- in one call, so that Redis answers others
local PASS_SECONDS = 30

local MEMORY, gauge = key('memory'), nil

-- The bytes used, the limit, and when they were measured.
local function memory()
  gauge = gauge or call('HMGET', MEMORY, 'base', 'written', 'limit', 'at')
  local unsent = counters[MEMORY] and counters[MEMORY].written or 0
  return (gauge[1] or 0) + (gauge[2] or 0) + unsent, tonumber(gauge[3]) or math.huge, tonumber(gauge[4]) or 0
end

local function is_short(bytes)
  local used, limit = memory()
  return used + bytes > SHORT_FROM * limit
end

-- What a string takes: Redis's allocator has four sizes between each two powers of two.
local function allocated(length)
  local step = 2 ^ (math.floor(math.log(length + 1) / math.log(2)) - 2)
  return length > 0 and math.ceil(length / step) * step or 0
end

-- Whose room a job takes. Plain producers share one queue, so they can only be held back together.
local function holder(job) return job.plain and DEFAULT_TENANT or job.tenant end

-- The bytes of a tenant's ended jobs, and of its others.
local function held_by(tenant)
  local fields, held = call('HGETALL', key('room', tenant)), {ended = 0, unfinished = 0}
  for i = 1, #fields, 2 do
    local kind, expires = string.match(fields[i], '(%a+) (%d+)')
    if tonumber(expires) > now then
      held[kind] = held[kind] + fields[i + 1]
    else
      call('HDEL', key('room', tenant), fields[i])
    end
  end
  return held.ended, held.unfinished
end

-- Redis does not say when a key expires, so an ended job's bytes are filed under about that time.
-- An unfinished job's count for a day, so that no error in them lasts.
local function hold(job, bytes, expires)
  local kind, period = expires and 'ended' or 'unfinished', math.ceil((expires and job.ttl or DAY) / 32)
  local room = key('room', holder(job))
  local field = string.format('%s %d', kind, math.ceil((expires or job.at + DAY) / period) * period)
  add(MEMORY, 'written', bytes)
  local total = call('HINCRBY', room, field, string.format('%d', bytes))
  if total < 0 then
    call('HDEL', room, field)
  elseif total == bytes then -- the field is new, or was 0
    local seconds = 2 * math.max(job.ttl, DAY)
    if call('TTL', room) < seconds then call('EXPIRE', room, seconds) end
    if call('HLEN', room) > 128 then held_by(holder(job)) end -- which clears away the old ones
  end
end

-- Call it before an ended job's outcome is deleted or replaced by one of `bytes_left`.
local function release_outcome(id, job, bytes_left)
  local bytes, expires = call('STRLEN', outcome_key(id)), call('PEXPIRETIME', outcome_key(id)) / 1000
  if bytes > 0 then hold(job, bytes_left - allocated(bytes), expires) end
end

local DROPPED = '{"status":"FAILURE","result":{"exc_module":"builtins","exc_type":"LookupError","exc_message":'
  .. '["the result had been read, and was dropped to free memory in Redis"]},"dropped":true,"task_id":'

-- Drop results that have been read, oldest first, until `bytes` more fit well within the limit.
local function make_room(bytes)
  for _ = 1, MAX_DROPPED do
    local used, limit = memory()
    local id = used + bytes > DROP_FROM * limit and call('LPOP', key('read'))
    if not id then return end
    local job = load(id)
    if job and job.state == 'succeeded' and not job.dropped and not job.lease then
      local notice = DROPPED .. cjson.encode(id) .. '}'
      release_outcome(id, job, #notice)
      call('SET', outcome_key(id), notice, 'XX', 'KEEPTTL')
      call('DEL', key('stream', id))
      job.dropped = true
      call('SET', key('job', id), cjson.encode(job), 'KEEPTTL')
    end
  end
end

-- A caller may wait for one job before it reads the results that hold that job back. So each tenant has
-- one pass, for a job that is awaited. It is free again once that job's result has gone. In case that caller
-- has left, it is also given out anew after a while, for as long as that leaves room for other tenants.
-- Celery does not say which task it waits for, so one that `started` before the last may pass too.
local function take_pass(tenant, id, bytes, started)
  local pass, used, limit = key('pass', tenant), memory()
  local last_started, last_id = string.match(call('GET', pass) or '', '^(%S+) (.*)')
  if last_id == id then return true end
  local last = last_id and load(last_id)
  local has_result = last and last.state == 'succeeded' and not last.dropped
  if has_result and call('EXISTS', outcome_key(last_id)) == 1 or last and not is_final(last) then
    local is_older = started and started < tonumber(last_started) and used + bytes <= limit
    local is_late = DAY - call('TTL', pass) >= PASS_SECONDS and used + bytes <= SECOND_PASS_UP_TO * limit
    if not (is_older or is_late) then return false end
  end
  return call('SET', pass, (started or now) .. ' ' .. id, 'EX', DAY)
end
