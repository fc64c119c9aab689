-- Shared by every script. A script has no rollback, so none may raise after its first write.
-- scripts.py defines DEFAULT_TENANT, STEPS (the priorities) and HISTOGRAM_SECONDS before this file.
--
-- Celery's and kombu's keys
--   stokehold.MODEL[SEP STEP]        list    the inbox: the queue of plain producers and the default tenant
--   celery-task-meta-ID              string  the one stored outcome, as AsyncResult reads it
--   celery-taskset-meta-GROUP[.s]    any     an unfinished chord's size, and beside it the parts that have ended
-- Ours, all under "stokehold:"
--   job:ID                           string  the job's record (JobRecord in records.py); expires with the outcome
--   body:ID                          string  a large message's body, kept out of the lists
--   stream:ID                        string  the current attempt's deltas, each followed by a comma
--   replay:ID                        string  a failed job's message
--   staged:LEASE:ID                  string  a large outcome, for the moment until finish.lua renames it
--   once:DIGEST                      string  an idempotency key: the body's fingerprint, then the job id
--   revoked:ID                       string  a revoke of a task that no worker has seen yet
--   lane:MODEL:STEP:TENANT           list    any other tenant's queue
--   turns:MODEL:STEP                 zset    tenants with work, by virtual time: the requests served to each
--   popped:MODEL                     hash    a queue's key: messages taken since it was last empty
--   arrivals:MODEL:STEP              zset    times, by the ticket that the inbox had reached then
--   ended:MODEL                      hash    STEP:TENANT: messages in that queue whose job has ended
--   untrimmed:MODEL                  set     STEP:TENANT of queues that may have such messages at their head
--   delayed:MODEL                    zset    messages, by the time they are due
--   suspects:MODEL                   list    messages that were running at several deaths of a worker
--   quarantine:MODEL                 string  the one worker that may run suspects
--   unreadable:MODEL                 list    dead letters: the last messages that had no task id
--   leases                           zset    MODEL|WORKER|NONCE, by the time it lapses
--   held:LEASE                       hash    job id: message
--   stop:LEASE                       set     held jobs that someone else has ended
--   joined:LEASE                     set     held jobs whose stream has a new reader, expiring
--   deadlines, failed, webhooks      zset    job ids, by time
--   history:MODEL                    zset    the latest jobs that succeeded or were cancelled, by time
--   models, workers                  hash    name: JSON
--   registered, removed              zset    models, by the time of their newest registration, or their removal
--   commit:REPOSITORY@BRANCH         string  the commit of a hub model that the fleet's workers load
--   removed-canvases                 hash    job id: what ended it, and its message, until its canvas is told
--   processes                        hash    a supervisor's or gateway's name: until when it stands, its status
--   reload:NAME                      string  a request of `stokehold apply` to that process
--   unowned                          set     names that have a queue and no model
--   scan, chord-scan                 string  how far the searches for such queues, and for chords, have come
--   model:MODEL                      hash    counters, histograms, the last failures; `paused`, `drained:WORKER`
--   samples:MODEL                    list    recent load, newest first
--   usage:DAY                        hash    MODEL:prompt|completion:TENANT: tokens
--   webhook:ID                       string  an ended job's webhook, JSON, until it is delivered
--   receiver:ORIGIN, receivers       zset    a receiver's webhooks, by the time they are due; the set of ORIGINs
--   run:ID                           string  the progress of a bulk run or a batch, expiring
--   runs:TENANT, run-tenants         zset    a tenant's runs, and those tenants, by the time of their last report
--   stop-run:ID:STARTED              string  asks a bulk run to stop, expiring
--   answered:MINUTE                  hash    RUN:MODEL: the rows that workers answered in that minute, expiring
--   file:ID, batch:ID                hash    the record of an OpenAI file or batch
--   files:TENANT, batches:TENANT     zset    a tenant's ids, which sort by age
--   holdings:TENANT                  hash    how many bytes, files and open batches a tenant has
--   retention                        zset    files and ended batches, by the time they are to go
--   open-batches                     zset    batches that have not ended, by when their runner's lease lapses
--   ended-batches                    list    the latest few, for the fleet page
--   rate:TENANT                      string  when a tenant's request allowance is full again
--   memory                           hash    Redis's `limit`; the bytes used, as `base` + `written`; when measured
--   room:TENANT                      hash    ended|unfinished TIME: the bytes of a tenant's jobs, which count until then
--   read                             list    jobs whose results have been read, and may be dropped
--   held-back                        zset    tenants whose results wait for room, by until when that is known
--   awaited:TENANT, pass:TENANT      any     such a tenant's jobs that callers wait for; the one that may go ahead
--   chord:GROUP                      string  the bytes of a chord's results so far, expiring
--   clock                            string  when upkeep last ran
-- Channels: stokehold:bell:MODEL wakes workers, stokehold:client:ID notifies a waiting client.

local call = redis.call
local DB, DATE_DONE = ARGV[1], ARGV[2]
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local DAY = 86400
local STARTED = '{"status":"STARTED","result":{"hostname":'

local function key(kind, a, b, c)
  if not a then return 'stokehold:' .. kind end
  if not b then return 'stokehold:' .. kind .. ':' .. a end
  return 'stokehold:' .. kind .. ':' .. a .. ':' .. b .. (c and ':' .. c or '')
end

local function outcome_key(id) return 'celery-task-meta-' .. id end
local function tenants_key(model, step) return key('turns', model, step) end

local function queue_key(model, step, tenant)
  if tenant ~= DEFAULT_TENANT then return key('lane', model, step, tenant) end
  return 'stokehold.' .. model .. (step > 0 and '\6\22' .. step or '')
end

local function load(id)
  local stored = call('GET', key('job', id))
  return stored and cjson.decode(stored)
end

local function is_final(job) return job.state ~= 'queued' and job.state ~= 'running' end

-- A record outlives its message, wherever that is, so that an ended job can never run again.
local function save(id, job)
  if is_final(job) and not job.message_waits and not job.lease then
    job.size, job.started, job.attempt = nil, nil, job.streams and job.attempt -- it is kept for long
    call('SET', key('job', id), cjson.encode(job), 'EX', job.ttl)
  else
    call('SET', key('job', id), cjson.encode(job))
  end
end

-- Counters, notifications, events and ended jobs are gathered here and sent once, by `reply`.
local counters, notifications, models_to_wake, events, histories = {}, {}, {}, {}, {}

local function add(hash, field, amount)
  counters[hash] = counters[hash] or {}
  counters[hash][field] = (counters[hash][field] or 0) + amount
end

local function count(model, field, amount) add(key('model', model), field, amount or 1) end

local function counted(model, field)
  local hash = key('model', model)
  return (tonumber(call('HGET', hash, field)) or 0) + (counters[hash] and counters[hash][field] or 0)
end

local function add_to_history(model, id)
  histories[model] = histories[model] or {}
  table.insert(histories[model], id)
end

local function notify_watchers(job, item)
  for _, client in ipairs(job.watchers or {}) do
    notifications[client] = notifications[client] or {}
    table.insert(notifications[client], item)
  end
end

local MAX_WATCHERS = 32 -- past this many, the oldest watcher finds out by polling

local function watch(job, client)
  job.watchers = job.watchers or {}
  for _, known in ipairs(job.watchers) do
    if known == client then return end
  end
  table.insert(job.watchers, client)
  if #job.watchers > MAX_WATCHERS then table.remove(job.watchers, 1) end
end

-- A Celery task event, for Flower. It is sent from here so that it cannot disagree with the store.
local function send_event(kind, id, job, fields)
  fields.type, fields.uuid, fields.name, fields.timestamp = 'task-' .. kind, id, job.task, now
  fields.hostname, fields.utcoffset, fields.pid = job.worker or 'queue@stokehold', 0, 0
  events[#events + 1] = fields
end

local function reply(value)
  for hash, fields in pairs(counters) do
    for field, amount in pairs(fields) do
      if amount ~= 0 then call('HINCRBY', hash, field, string.format('%.0f', amount)) end
    end
  end
  for model, ids in pairs(histories) do
    local history, time = key('history', model), string.format('%.6f', now)
    for _, id in ipairs(ids) do call('ZADD', history, time, id) end
    call('ZREMRANGEBYRANK', history, 0, -MAX_ENDED_LISTED - 1)
  end
  for client, items in pairs(notifications) do
    call('PUBLISH', key('client', client), '[' .. table.concat(items, ',') .. ']')
  end
  for model in pairs(models_to_wake) do call('PUBLISH', key('bell', model), '') end
  if #events > 0 then
    call('PUBLISH', '/' .. DB .. '.celeryev/task.multi',
      '{"content-type":"application/json","content-encoding":"utf-8","headers":{},"properties":'
      .. '{"delivery_tag":"event","delivery_info":{"exchange":"celeryev","routing_key":"task.multi"}},"body":'
      .. cjson.encode(cjson.encode(events)) .. '}')
  end
  return value
end
