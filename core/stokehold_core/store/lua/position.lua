-- How many jobs go before a queued one, if no more arrive. ARGV: id. Replies false unless it is in a lane.

local job = load(ARGV[3])
if not job or job.state ~= 'queued' or job.message_waits ~= 'lane' then return false end

local own = lane_key(job.model, job.step, job.tenant)
local in_lane = math.max(0, math.min(job.ticket - popped(job.model, own), call('LLEN', own)) - 1)
local ahead = in_lane
for _, step in ipairs(STEPS) do
  if step < job.step then ahead = ahead + waiting_at(job.model, step) end
end
for _, tenant in ipairs(tenants_at(job.model, job.step)) do
  if tenant ~= job.tenant then
    ahead = ahead + math.min(in_lane + 1, call('LLEN', lane_key(job.model, job.step, tenant)))
  end
end
return math.min(ahead, math.max(0, waiting(job.model) - 1))
