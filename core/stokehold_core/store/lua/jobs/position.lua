-- How many jobs go before a queued one, if no more arrive.
-- ARGV: id. Replies false unless its message is in a tenant queue.

local MAX_TENANTS_READ = 64 -- where more have work, these stand for all

local job = load(ARGV[3])
if not job or job.state ~= 'queued' or job.message_waits ~= 'lane' then return false end

local model, own = job.model, queue_key(job.model, job.step, job.tenant)
local ahead_in_own = math.max(0, math.min(job.ticket - popped(model, own), call('LLEN', own)) - 1)

-- In round-robin, another tenant has one job served for each of this tenant's.
local function ahead_in(tenant)
  if tenant == job.tenant then return 0 end
  return math.min(ahead_in_own + 1, call('LLEN', queue_key(model, job.step, tenant)))
end

local function ahead_in_other_named_tenants()
  local tenants, read, total = tenants_key(model, job.step), 0, 0
  local others = call('ZCARD', tenants)
  for _, tenant in ipairs(call('ZRANGE', tenants, 0, MAX_TENANTS_READ - 1)) do
    if tenant ~= DEFAULT_TENANT and tenant ~= job.tenant then
      read, total = read + 1, total + ahead_in(tenant)
    end
  end
  if call('ZSCORE', tenants, DEFAULT_TENANT) then others = others - 1 end
  if job.tenant ~= DEFAULT_TENANT then others = others - 1 end
  return read > 0 and math.floor(total * others / read) or 0
end

local ahead = ahead_in_own + ahead_in(DEFAULT_TENANT) + ahead_in_other_named_tenants()
for _, step in ipairs(STEPS) do
  if step < job.step then ahead = ahead + waiting_at(model, step) end
end
return math.min(ahead, math.max(0, waiting(model) - 1))
