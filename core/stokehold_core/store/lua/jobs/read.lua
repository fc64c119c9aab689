-- Read jobs, and have a client notified of those that have not ended.
-- ARGV: the client to notify or '', then for each job: id, '1' to read its stream too.
-- Replies for each: false if it is unknown; else its record, the bytes of its outcome if it has ended, and its stream.

local JOINED_SECONDS = 10

local client, found = ARGV[3], {}
for i = 4, #ARGV, 2 do
  local id, with_stream = ARGV[i], ARGV[i + 1] == '1'
  local job = load(id)
  if job and not is_final(job) then
    if foreign_outcome(id) then
      interrupt(id, job)
    elseif client ~= '' then
      watch(job, client)
      save(id, job)
      if with_stream and job.lease then -- its worker may have deltas that are not stored yet
        call('SADD', key('joined', job.lease), id)
        call('EXPIRE', key('joined', job.lease), JOINED_SECONDS)
      end
    end
  end
  local stream = job and with_stream and call('GET', key('stream', id)) or ''
  found[#found + 1] = job and {cjson.encode(job), is_final(job) and math.max(1, call('STRLEN', outcome_key(id))) or 0, stream}
end
return reply(found)
