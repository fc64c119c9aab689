-- The records of OpenAI's files and batches: hashes in which every value is JSON. ARGV: a verb, its arguments.
--
-- A file is reserved before its bytes are written and dropped after they are removed, and users see it only
-- in between. So whatever is killed, `retention` knows of every byte in storage.

local SWEEP_BATCH, SWEEP_SECONDS = 100, 60
local RECENT = 20

local verbs = {}
local OPEN, RETENTION = key('open-batches'), key('retention')
local second = math.floor(now)

local function get(record, field)
  local stored = call('HGET', record, field)
  return stored and cjson.decode(stored)
end

-- `fields` are JSON already, so that users' text never passes through cjson's tables.
local function put(record, fields)
  for field, json in pairs(fields) do call('HSET', record, field, json) end
end

local function held(tenant, what) return tonumber(call('HGET', key('holdings', tenant), what)) or 0 end

local function hold(tenant, what, amount)
  if amount ~= 0 and call('HINCRBY', key('holdings', tenant), what, string.format('%.0f', amount)) == 0 then
    call('HDEL', key('holdings', tenant), what)
  end
end

-- Files

-- Replies the bytes granted, or the name of the limit that is reached. With no quota, nothing is refused.
function verbs.reserve(a)
  local room = (a.quota or math.huge) - held(a.tenant, 'bytes')
  if room <= 0 then return 'quota_bytes' end
  if held(a.tenant, 'files') >= (a.max_files or math.huge) then return 'max_files' end
  local bytes = math.min(a.bytes, room)
  call('HSET', key('file', a.id), 'tenant', cjson.encode(a.tenant), 'bytes', string.format('%.0f', bytes))
  call('ZADD', RETENTION, now + a.seconds, a.id)
  hold(a.tenant, 'bytes', bytes)
  hold(a.tenant, 'files', 1)
  return bytes
end

local function is_reserved(id)
  return call('EXISTS', key('file', id)) == 1 and call('HEXISTS', key('file', id), 'withdrawn') == 0
end

-- Keep a reservation for a while longer. A renewal that arrives late must not shorten a published file's life.
function verbs.extend(a)
  if is_reserved(a.id) and call('HEXISTS', key('file', a.id), 'expires_at') == 0 then
    call('ZADD', RETENTION, now + a.seconds, a.id)
  end
end

function verbs.publish(a)
  if not is_reserved(a.id) then return false end
  local file = key('file', a.id)
  local tenant, reserved = get(file, 'tenant'), get(file, 'bytes')
  put(file, a.fields)
  hold(tenant, 'bytes', get(file, 'bytes') - reserved)
  call('ZADD', key('files', tenant), 0, a.id)
  call('ZADD', RETENTION, get(file, 'expires_at'), a.id)
  return true
end

-- Hide a file or an ended batch. Replies whether its bytes may go now: a batch may still be reading them.
function verbs.withdraw(a)
  local is_file = string.sub(a.id, 1, 4) == 'file'
  local record = key(is_file and 'file' or 'batch', a.id)
  local tenant = get(record, 'tenant')
  call('ZADD', RETENTION, now + SWEEP_SECONDS, a.id)
  if not tenant then return true end
  call('HSET', record, 'withdrawn', 'true')
  call('ZREM', key(is_file and 'files' or 'batches', tenant), a.id)
  return (get(record, 'readers') or 0) == 0
end

function verbs.withdraw_expired()
  local free = {}
  for _, id in ipairs(call('ZRANGE', RETENTION, '-inf', now, 'BYSCORE', 'LIMIT', 0, SWEEP_BATCH)) do
    if verbs.withdraw({id = id}) then free[#free + 1] = id end
  end
  return free
end

function verbs.drop(a)
  local tenant = get(key('file', a.id), 'tenant')
  if tenant then
    hold(tenant, 'bytes', -get(key('file', a.id), 'bytes'))
    hold(tenant, 'files', -1)
  end
  call('DEL', key('file', a.id), key('batch', a.id))
  call('ZREM', RETENTION, a.id)
end

-- Batches

-- Replies nothing, or what stands in the way.
function verbs.open(a)
  if not call('ZSCORE', key('files', a.tenant), a.file) then return 'file' end
  if held(a.tenant, 'batches') >= a.max_open then return 'max_open_batches' end
  if held(a.tenant, 'bytes') > a.quota then return 'quota_bytes' end
  put(key('batch', a.id), a.fields)
  call('HINCRBY', key('file', a.file), 'readers', 1)
  call('ZADD', key('batches', a.tenant), 0, a.id)
  call('ZADD', OPEN, now, a.id)
  hold(a.tenant, 'batches', 1)
end

local function enter(batch, status)
  call('HSET', batch, 'status', cjson.encode(status))
  call('HSETNX', batch, status .. '_at', second)
end

local function must_stop(batch)
  return (get(batch, 'status') == 'cancelling' and 'cancelled') or (get(batch, 'expires_at') <= now and 'expired')
end

function verbs.cancel(a)
  local batch = key('batch', a.id)
  local status = get(batch, 'status')
  if status == 'validating' or status == 'in_progress' then enter(batch, 'cancelling') end
  return call('HGETALL', batch)
end

-- Lease the batch that has waited longest. One that must stop is taken even by a runner with no room.
function verbs.claim(a)
  for _, id in ipairs(call('ZRANGE', OPEN, '-inf', now, 'BYSCORE')) do
    local batch = key('batch', id)
    local fits = (a.room and not a.full[get(batch, 'tenant')]) or (a.room_to_stop and must_stop(batch))
    if fits and not a.own[id] and get(batch, 'version') <= a.version then
      -- A lease that was never released is a dead runner's.
      if call('HSET', batch, 'lease', cjson.encode(a.lease)) == 0 then call('HINCRBY', batch, 'setbacks', 1) end
      call('ZADD', OPEN, now + a.seconds, id)
      return call('HGETALL', batch)
    end
  end
end

local function leased(a) return get(key('batch', a.id), 'lease') == a.lease and key('batch', a.id) end

-- Record progress and keep the lease. Replies nothing if it is lost, else why the batch must stop, or ''.
function verbs.renew(a)
  local batch = leased(a)
  if not batch then return false end
  put(batch, a.fields)
  if a.status and get(batch, 'status') ~= 'cancelling' and not get(batch, a.status .. '_at') then
    enter(batch, a.status)
  end
  call('ZADD', OPEN, now + a.seconds, a.id)
  return must_stop(batch) or ''
end

function verbs.release(a)
  local batch = leased(a)
  if not batch then return false end
  call('HDEL', batch, 'lease')
  call('HINCRBY', batch, 'setbacks', a.setbacks)
  call('ZADD', OPEN, now + a.seconds, a.id)
  return 1
end

-- The files appear in the same step as the final status.
function verbs.close(a)
  local batch = leased(a)
  if not batch then return false end
  for _, file in ipairs(a.files) do
    if not is_reserved(file.id) then return false end
  end
  for _, file in ipairs(a.files) do verbs.publish(file) end
  put(batch, a.fields)
  enter(batch, get(batch, 'status') == 'cancelling' and 'cancelled' or a.status)
  call('HDEL', batch, 'lease')
  call('ZREM', OPEN, a.id)
  call('ZADD', RETENTION, now + a.seconds, a.id)
  call('LPUSH', key('ended-batches'), a.id)
  call('LTRIM', key('ended-batches'), 0, RECENT - 1)
  hold(get(batch, 'tenant'), 'batches', -1)
  local input = get(batch, 'input_file_id')
  if call('HINCRBY', key('file', input), 'readers', -1) == 0 and not is_reserved(input) then
    call('ZADD', RETENTION, now, input)
  end
  return true
end

return verbs[ARGV[3]](cjson.decode(ARGV[4]))
