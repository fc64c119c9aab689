-- How a job leaves a worker without an outcome, and how a poison message, one that kills engines, is found.

-- Deaths that make a job a suspect. A job is less likely to be the cause of a lost worker than of a dead engine.
local SUSPECT_AFTER = {engine = 2, worker = 3}
local GROUP_DIVISOR = 32 -- suspects run again in groups this many times smaller than the one that died
local MAX_DEATHS_ALONE, MIN_DEATHS = 2, 3
local RESTART_SECONDS = 180 -- how long suspects wait for the engine that they may have killed

local function unlease(lease, id, job)
  call('HDEL', key('held', lease), id)
  call('SREM', key('stop', lease), id)
  job.lease = nil
end

-- `death` is {blame, jobs_running} when the job goes back because its engine or worker died.
local function hand_back(lease, id, job, message, due, death)
  unlease(lease, id, job)
  if death and not has_ended(id, job) then
    job.deaths = (job.deaths or 0) + 1
    if death.jobs_running == 1 then job.deaths_alone = (job.deaths_alone or 0) + 1 end
    if job.deaths >= MIN_DEATHS and (job.deaths_alone or 0) >= MAX_DEATHS_ALONE then
      store_failure(id, job, 'engine_killer', 'the engine or its worker died ' .. job.deaths
        .. ' times while running this job, ' .. job.deaths_alone .. ' of them with no other job on it', message)
    elseif job.company or job.deaths >= SUSPECT_AFTER[death.blame] then
      job.company = math.max(1, math.floor(death.jobs_running / GROUP_DIVISOR))
    end
  end
  if has_ended(id, job) then
    if job.plain then enqueue(job, message, true) end -- a worker has yet to follow its canvas
    return save(id, job)
  end
  call('DEL', outcome_key(id))
  count(job.model, 'redelivered', due and 0 or 1)
  send_event('retried', id, job, {exception = death and death.blame .. ' died' or 'handed back', traceback = ''})
  if due then
    call('ZADD', key('delayed', job.model), due, message)
    job.message_waits, job.due, job.attempts = 'delayed', due, job.attempts - 1
  elseif job.company then
    call('RPUSH', key('suspects', job.model), message)
    call('HSET', key('model', job.model), 'suspect_since', job.at)
    job.message_waits, models_to_wake[job.model] = 'suspects', true
    if death and death.blame == 'engine' then
      call('SET', key('quarantine', job.model), job.worker, 'EX', RESTART_SECONDS)
    end
  else
    enqueue(job, message, true)
  end
  job.state, job.worker = 'queued', nil
  save(id, job)
end

-- End a lease and hand back all that it holds, oldest at the front.
local function end_lease(lease, blame)
  local held, jobs, jobs_running = call('HGETALL', key('held', lease)), {}, 0
  for i = 1, #held, 2 do
    local job = load(held[i])
    if job and job.lease == lease then
      jobs[#jobs + 1] = {id = held[i], job = job, message = held[i + 1]}
      if not is_final(job) then jobs_running = jobs_running + 1 end
    end
  end
  table.sort(jobs, function(a, b) return a.job.at > b.job.at end)
  local death = blame and {blame = blame, jobs_running = jobs_running}
  for _, entry in ipairs(jobs) do hand_back(lease, entry.id, entry.job, entry.message, nil, death) end
  call('DEL', key('held', lease), key('stop', lease))
  call('ZREM', key('leases'), lease)
  return #jobs
end
