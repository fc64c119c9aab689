-- Drop all that is stored for jobs, cancelling those that have not ended. ARGV: their ids.

for i = 3, #ARGV do
  local id = ARGV[i]
  local job = load(id)
  if job then
    interrupt(id, job, 'cancelled', 'the job was cancelled')
    call('UNLINK', outcome_key(id), key('stream', id), key('body', id), key('replay', id))
    call('ZREM', key('failed'), id)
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
