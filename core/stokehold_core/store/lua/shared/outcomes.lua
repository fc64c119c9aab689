-- How a job streams and ends. The first outcome stored wins.

local STREAM_SECONDS = 600 -- after the end; later readers get the whole text from the result
local INLINE_BYTES = 32768 -- a larger outcome is fetched by the client that wants it
local DURABLE_BYTES = 2 ^ 18 -- of a bulk task's outcome

local CELERY_STATES = {SUCCESS = 'succeeded', FAILURE = 'failed', REVOKED = 'cancelled'}

-- An outcome that another Celery worker stored: it heard a revoke, or an earlier step of a chain failed.
local function foreign_outcome(id)
  local stored = call('GET', outcome_key(id))
  if not stored or string.sub(stored, 1, #STARTED) == STARTED then return end
  local readable, meta = pcall(cjson.decode, stored)
  return readable and type(meta) == 'table' and CELERY_STATES[meta.status]
end

-- It is written anew, because a string that has grown takes up to twice its length.
local function expire_stream(id, job)
  local stream = call('GET', key('stream', id))
  if stream then call('SET', key('stream', id), stream, 'EX', math.min(STREAM_SECONDS, job.ttl)) end
end

-- Storing the same deltas again changes nothing. False if the job must start again, as Redis has lost
-- the deltas before these. The caller saves the record.
local function store_deltas(id, job, bytes_before, deltas_before, deltas)
  local stream, offset = key('stream', id), tonumber(bytes_before)
  if offset > 0 and call('STRLEN', stream) < offset then return is_final(job) end
  if deltas == '' then return true end
  call('SETRANGE', stream, offset, deltas)
  job.streams = true
  if is_final(job) then expire_stream(id, job) end -- cancelled, but its watchers may have heard these
  notify_watchers(job, '["deltas",' .. cjson.encode(id) .. ',"' .. job.attempt .. '",' .. deltas_before
    .. ',[' .. string.sub(deltas, 1, -2) .. ']]')
  return true
end

-- The caller saves the record.
local function close_record(id, job, state, outcome)
  job.state = state
  count(job.model, state)
  if state == 'succeeded' or state == 'cancelled' then add_to_history(job.model, id) end
  if job.message_waits == 'lane' then count_ended(job, 1) end
  if job.deadline then call('ZREM', key('deadlines'), id) end
  if job.once then call('EXPIRE', key('once', job.once), job.ttl) end
  if job.webhook then call('ZADD', key('webhooks'), now, id) end
  if job.streams then expire_stream(id, job) end
  if job.bytes then hold(job, -job.bytes) end
  if job.replayable then
    call('EXPIRE', key('body', id), job.ttl)
  else
    if job.has_body then call('UNLINK', key('body', id)) end
    job.bytes, job.has_body = nil, nil
  end
  local length = outcome and #outcome or call('STRLEN', outcome_key(id))
  hold(job, allocated(length) + KEYS_BYTES + (job.bytes or 0), now + job.ttl)
  local inline = outcome and #outcome <= INLINE_BYTES and outcome or 'null'
  notify_watchers(job, '["end",' .. cjson.encode(id) .. ',' .. cjson.encode(job.attempt or '') .. ',' .. inline .. ']')
  job.watchers = nil
  if state == 'succeeded' then
    send_event('succeeded', id, job, {result = '', runtime = now - (job.started or now)})
  elseif state == 'failed' then
    send_event('failed', id, job, {exception = job.code or 'failed', traceback = ''})
  else
    send_event('revoked', id, job, {terminated = job.lease ~= nil, expired = state == 'expired'})
  end
end

local function has_ended(id, job)
  if is_final(job) then return true end
  local state = foreign_outcome(id)
  if state then close_record(id, job, state) end
  return state and true or false
end

-- For Celery's `get()`. An app subscribes when it sends a task, and Redis holds a copy until that app listens.
local function announce(id, outcome) add(MEMORY, 'written', call('PUBLISH', outcome_key(id), outcome) * #outcome) end

local function has_subscriber(id) return call('PUBSUB', 'NUMSUB', outcome_key(id))[2] > 0 end

-- Writing a run's vectors to disk would take most of Redis's time, and keep urgent jobs waiting. So a large
-- outcome that `is_repeatable` goes to no file and no replica. If it is lost, its run sends the task again.
local function store_outcome(id, job, state, outcome, is_repeatable)
  local is_durable = not is_repeatable or #outcome < DURABLE_BYTES or not redis.set_repl -- fakeredis has none
  if not is_durable then
    call('UNLINK', outcome_key(id)) -- or a restart would take the note that it had started for its outcome
    redis.set_repl(redis.REPL_NONE)
  end
  call('SET', outcome_key(id), outcome, 'EX', job.ttl)
  if not is_durable then redis.set_repl(redis.REPL_ALL) end
  -- Even with nobody listening, publishing would copy a large outcome.
  if #outcome <= INLINE_BYTES or has_subscriber(id) then announce(id, outcome) end
  close_record(id, job, state, outcome)
end

-- A result that its worker wrote under another key, so that it need not be copied through Lua.
local function store_staged(id, job, state, staged)
  call('RENAME', staged, outcome_key(id))
  call('EXPIRE', outcome_key(id), job.ttl)
  if has_subscriber(id) then announce(id, call('GET', outcome_key(id))) end
  close_record(id, job, state)
end

-- The exception is one that any Celery app can raise. `message`, if given, is kept for a replay.
local function store_failure(id, job, code, text, message)
  local revoked = code == 'cancelled' or code == 'expired'
  local raised = revoked and {exc_module = 'celery.exceptions', exc_type = 'TaskRevokedError'}
    or {exc_module = 'builtins', exc_type = code == 'invalid_request' and 'ValueError' or 'RuntimeError'}
  raised.exc_message = {text}
  job.code = code
  if code ~= 'cancelled' then
    call('ZADD', key('failed'), now, id)
    call('ZREMRANGEBYRANK', key('failed'), 0, -MAX_ENDED_LISTED - 1)
  end
  if message and not revoked and code ~= 'invalid_request' then
    call('SET', key('replay', id), message, 'EX', job.ttl)
    job.replayable = true
  end
  store_outcome(id, job, revoked and code or 'failed',
    '{"status":"' .. (revoked and 'REVOKED' or 'FAILURE') .. '","result":' .. cjson.encode(raised)
    .. ',"error":' .. cjson.encode({version = 1, code = code, message = text})
    .. ',"traceback":null,"children":[],"date_done":"' .. DATE_DONE .. '","task_id":' .. cjson.encode(id) .. '}')
end

-- End a job from outside its worker, and tell that worker to stop. True if this ended it.
local function interrupt(id, job, code, text)
  if is_final(job) then return false end
  if not has_ended(id, job) then store_failure(id, job, code, text) end
  if job.lease then
    call('SADD', key('stop', job.lease), id)
    models_to_wake[job.model] = true
  end
  save(id, job)
  return job.state == code
end

local DEADLINE_PASSED = 'the deadline passed before the job finished'
