-- Note the results that a client has read, which may then be dropped, and the jobs that it waits for.
-- ARGV: the only tenant whose jobs count, or ''; how many ids are of results read; those; the ids awaited.
-- Replies whether any tenant's jobs wait for room.

local AWAITED_SECONDS = 5

local tenant, first_awaited = ARGV[3], 5 + ARGV[4]

local function load_own(id)
  local job = load(id)
  return job and (tenant == '' or job.tenant == tenant) and job
end

local read = {}
for i = 5, first_awaited - 1 do
  local id = ARGV[i]
  if tenant == '' and call('EXISTS', key('job', id)) == 1 or tenant ~= '' and load_own(id) then read[#read + 1] = id end
end
if #read > 0 then call('RPUSH', key('read'), unpack(read)) end
if call('EXISTS', key('held-back')) == 0 then return false end

make_room(0)
for i = first_awaited, #ARGV do
  local job = load_own(ARGV[i])
  if job and not is_final(job) and call('ZSCORE', key('held-back'), holder(job)) then
    call('SADD', key('awaited', holder(job)), ARGV[i])
    call('EXPIRE', key('awaited', holder(job)), AWAITED_SECONDS, 'NX')
    if job.state == 'queued' then models_to_wake[job.model] = true end
  end
end
return reply(true)
