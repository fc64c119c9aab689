-- List, count or cancel the jobs in one short stretch of one place. walk.py goes from stretch to stretch.
-- ARGV: 'list', 'count' or 'cancel'; the criteria (JSON); the place's kind, model, step and tenant; the position
-- to go on after, or ''; how many to read; seconds to keep a plain job's record; then the ids, if it lists ids.
-- Replies: the position to go on after, or false at the end; the bytes read; {id, record, position} for each job
-- listed; and how many were counted or cancelled, by their bulk run or ''.

local action, wanted = ARGV[3], cjson.decode(ARGV[4])
local kind, model, step, tenant = ARGV[5], ARGV[6], tonumber(ARGV[7]), ARGV[8]
local after, most, ttl = ARGV[9], tonumber(ARGV[10]), tonumber(ARGV[11])

local listed, by_run, bytes = {}, {}, 0

local function matches(id, job)
  for _, field in ipairs({'model', 'tenant', 'state', 'step', 'run'}) do
    if wanted[field] and job[field] ~= wanted[field] then return false end
  end
  if job.at > wanted.latest or job.at < wanted.earliest then return false end
  if kind == 'failed' or kind == 'history' then return is_final(job) end
  return job.state == (kind == 'running' and 'running' or 'queued') and not (job.plain and foreign_outcome(id))
end

local function cancels(job) return action == 'cancel' and job.run ~= BATCH_RUN end

local function act_on(id, job, position)
  if action == 'list' then
    listed[#listed + 1] = {id, cjson.encode(job), position}
  elseif not cancels(job) or interrupt(id, job, 'cancelled', 'the job was cancelled') then
    by_run[job.run or ''] = (by_run[job.run or ''] or 0) + 1
  end
end

local function visit(id, position)
  local job = id and load(id)
  if job and matches(id, job) then act_on(id, job, position) end
end

-- A plain producer's job has no record yet. One that is listed gets it now, so that its id can be used.
local function visit_plain(id, headers, ticket)
  local job = plain_record(model, step, headers, ttl, arrival(model, step, ticket))
  job.message_waits, job.ticket, job.in_inbox = 'lane', ticket, true
  if not matches(id, job) or call('EXISTS', key('revoked', id)) == 1 then return end
  if action == 'list' then call('SET', key('job', id), cjson.encode(job), 'EX', ttl) end
  act_on(id, job, tostring(ticket))
end

-- As in claim.lua: a producer may forget a result and use its id again.
local function is_forgotten(id, job)
  return is_final(job) and not job.message_waits and not job.lease and call('EXISTS', outcome_key(id)) == 0
end

-- A queue is in order of time, so a filter for its newest jobs bisects it. Returns how many at its head are older.
local function count_older(queue, taken)
  local low, high = 0, wanted.earliest > 0 and call('LLEN', queue) or 0
  while high - low > most do
    local middle = math.floor((low + high) / 2)
    local id = identify(call('LINDEX', queue, -middle))
    local job = id and load(id)
    -- A job that was handed back may stand behind a newer one, so it says nothing of those ahead of it.
    local is_in_order = job and job.attempts == 0 and job.ticket == taken + middle
    local submitted = is_in_order and job.at or id and not job and arrival(model, step, taken + middle)
    if submitted and submitted < wanted.earliest then low = middle else high = middle end
  end
  return low
end

-- The position is a ticket, which stays with its message as those before it are taken.
local function walk_queue()
  local queue = queue_key(model, step, tenant)
  local taken = popped(model, queue)
  local skipped = after == '' and count_older(queue, taken) or math.max(0, after - taken)
  local messages = call('LRANGE', queue, -skipped - most, -skipped - 1)
  local ticket, is_first, is_too_new = taken + skipped, skipped == 0, false
  local only_plain_can_match = (wanted.tenant or tenant) ~= tenant
  for i = #messages, 1, -1 do
    ticket, bytes = ticket + 1, bytes + #messages[i]
    local id, headers = identify(messages[i])
    local job = id and (headers or not only_plain_can_match) and load(id)
    local is_match = job and matches(id, job)
    -- Dropping the messages at the head frees their memory now, and keeps the next stretch near the head.
    is_first = is_first and job and not job.plain and cancels(job) and (is_match or is_final(job))
    if is_first then
      dequeue(model, step, tenant)
      leave_queue(job)
      if not is_match then save(id, job) end
    end
    if is_match then
      act_on(id, job, tostring(ticket))
    elseif headers and (not job or is_forgotten(id, job)) then
      visit_plain(id, headers, ticket)
    end
    -- Only a job that was handed back can stand ahead of an older one.
    is_too_new = job and not job.plain and job.attempts == 0 and job.at > wanted.latest
  end
  return #messages == most and not is_too_new and tostring(ticket)
end

-- The position counts from the end that workers do not take from.
local function walk_suspects()
  local position = tonumber(after) or 0
  local messages = call('LRANGE', key('suspects', model), position, position + most - 1)
  for _, message in ipairs(messages) do
    position, bytes = position + 1, bytes + #message
    visit(identify(message), tostring(position))
  end
  return #messages == most and tostring(position)
end

-- The position is a due time, and how many messages with that time were read.
local function walk_delayed()
  local delayed = key('delayed', model)
  local due, ties = string.match(after, '^(%S+) (%d+)$')
  local first = due and call('ZCOUNT', delayed, '-inf', '(' .. due) or 0
  ties = due and math.min(tonumber(ties), call('ZCOUNT', delayed, due, due)) or 0
  local entries = call('ZRANGE', delayed, first + ties, first + ties + most - 1, 'WITHSCORES')
  for i = 1, #entries, 2 do
    ties = entries[i + 1] == due and ties + 1 or 1
    due, bytes = entries[i + 1], bytes + #entries[i]
    visit(identify(entries[i]), due .. ' ' .. ties)
  end
  return #entries == 2 * most and due .. ' ' .. ties
end

local function walk_ids()
  for i = 12, #ARGV do visit(ARGV[i], '') end
  return false
end

local position = (({queue = walk_queue, suspects = walk_suspects, delayed = walk_delayed})[kind] or walk_ids)()
local counts = {}
for run, jobs in pairs(by_run) do counts[#counts + 1] = {run, jobs} end
return reply({position, bytes, listed, counts})
