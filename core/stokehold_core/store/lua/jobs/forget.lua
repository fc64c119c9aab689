-- Drop all that is stored for jobs, cancelling those that have not ended.
-- ARGV: '1' to keep those that failed or expired, then the jobs' ids.

local keep_failed = ARGV[3] == '1'

local function has_failed(job) return job.state == 'failed' or job.state == 'expired' end

for i = 4, #ARGV do
  local id = ARGV[i]
  local job = load(id)
  if job and not (keep_failed and has_failed(job)) then
    interrupt(id, job, 'cancelled', 'the job was cancelled')
    release_outcome(id, job, -KEYS_BYTES - (job.bytes or 0))
    call('UNLINK', outcome_key(id), key('stream', id), key('body', id), key('replay', id))
    call('ZREM', has_failed(job) and key('failed') or key('history', job.model), id)
    if job.once then call('DEL', key('once', job.once)) end
    if job.message_waits or job.lease then
      job.ttl = 1
      save(id, job)
    else
      call('DEL', key('job', id))
    end
  end
end
return reply(true)
