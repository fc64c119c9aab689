-- Store outcomes, then acknowledge. Only the holder of a job's lease can.
-- ARGV: lease, the bytes that reserve.lua has counted for these, then for each job: id, '' or an error code, the outcome or the error's text,
-- '1' to keep the lease (a canvas follows), prompt tokens, completion tokens,
-- the end of its stream as append.lua takes it: bytes before, deltas before, the deltas,
-- and '' or, for a bulk task, how many rows 'succeeded' or have each error code (JSON).
-- An outcome of '' stands for the one at staged:LEASE:ID.
-- Replies the ids that this lease does not hold, and the bytes that its next call may bring with none reserved;
-- or false, with no job changed, if a staged outcome is missing.

local USAGE_DAYS = 35
local ARGUMENTS_PER_JOB = 10
local FEWEST_UNRESERVED, MOST_UNRESERVED = 2 ^ 18, 2 ^ 23
local WORKERS_AT_ONCE = 500 -- so many may each store what they have not reserved, and memory is still not short

local lease, not_held = ARGV[3], {}
local day = math.floor(now / DAY)
local usage, answered = key('usage', day), key('answered', math.floor(now / 60))

local function observe(model, name, seconds)
  local bound = 'inf'
  for i = #HISTOGRAM_SECONDS, 1, -1 do
    if seconds > HISTOGRAM_SECONDS[i] then break end
    bound = HISTOGRAM_SECONDS[i]
  end
  count(model, name .. ':' .. bound)
  count(model, name .. '_microseconds', math.max(0, seconds) * 1e6)
end

local function charge(job, side, tokens)
  count(job.model, side .. '_tokens', tokens)
  add(usage, job.model .. ':' .. side .. ':' .. job.tenant, tokens)
end

-- Returns the task's state. One with no good row has failed, though its result still holds each row's error.
local function count_rows(job, rows)
  for ending, amount in pairs(rows) do
    count(job.model, 'rows_' .. ending, amount)
    if ending ~= 'succeeded' then count(job.model, 'rows_failed', amount) end
  end
  if not rows.succeeded then
    job.code = next(rows)
    return 'failed'
  end
  if job.run then add(answered, job.run .. ':' .. job.model, rows.succeeded) end
  return 'succeeded'
end

local staged = {}
for i = 5, #ARGV, ARGUMENTS_PER_JOB do
  if ARGV[i + 1] == '' and ARGV[i + 2] == '' then staged[#staged + 1] = key('staged', lease, ARGV[i]) end
end
if #staged > 0 and call('EXISTS', unpack(staged)) < #staged then
  call('UNLINK', unpack(staged))
  return false
end

add(MEMORY, 'written', -ARGV[4])
for i = 5, #ARGV, ARGUMENTS_PER_JOB do
  local id, code, text = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local job = load(id)
  if not job or job.lease ~= lease then
    not_held[#not_held + 1] = id
  elseif not store_deltas(id, job, ARGV[i + 6], ARGV[i + 7], ARGV[i + 8]) then
    hand_back(lease, id, job, call('HGET', key('held', lease), id)) -- a stream must be whole
    not_held[#not_held + 1] = id
  else
    if not has_ended(id, job) then
      if code == '' then
        local state = ARGV[i + 9] == '' and 'succeeded' or count_rows(job, cjson.decode(ARGV[i + 9]))
        if text == '' then
          store_staged(id, job, state, key('staged', lease, id))
        else
          store_outcome(id, job, state, text, ARGV[i + 9] ~= '')
        end
        charge(job, 'prompt', tonumber(ARGV[i + 4]))
        charge(job, 'completion', tonumber(ARGV[i + 5]))
      else
        store_failure(id, job, code, text, call('HGET', key('held', lease), id))
      end
      observe(job.model, 'queue', job.started - job.at)
      observe(job.model, 'engine', now - job.started)
    end
    if ARGV[i + 3] ~= '1' then unlease(lease, id, job) end
    save(id, job)
  end
end
if #staged > 0 then call('UNLINK', unpack(staged)) end -- those that came too late
local used, limit = memory()
local plenty = math.min(MOST_UNRESERVED, (SHORT_FROM * limit - used) / WORKERS_AT_ONCE)
local unreserved = is_short(0) and 0 or math.max(FEWEST_UNRESERVED, plenty)
reply()
if counters[usage] then call('EXPIREAT', usage, (day + USAGE_DAYS) * DAY, 'NX') end
if counters[answered] then call('EXPIRE', answered, 120) end
return {not_held, unreserved}
