-- ARGV: id, for how many seconds to remember it if it is unknown (0: not at all), and optionally a name
-- for this call, so that repeating it after a lost reply gives the same answer.
-- Replies 1 if this ended the job, 0 if it had ended, false if it is unknown.

local id, remember, call_name = ARGV[3], tonumber(ARGV[4]), ARGV[5]
local job = load(id)
if not job then
  -- It may be a task of the user's own, so its outcome is not ours to write.
  if remember > 0 then call('SET', key('revoked', id), '', 'EX', remember) end
  return false
end
local was_this_call = call_name and job.state == 'cancelled' and job.canceller == call_name
if is_final(job) then return was_this_call and 1 or 0 end
job.canceller = call_name
return reply(interrupt(id, job, 'cancelled', 'the job was cancelled') and 1 or 0)
