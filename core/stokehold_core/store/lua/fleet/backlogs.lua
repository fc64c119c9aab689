-- ARGV: model, step, tenants. Replies for each tenant: how many of its jobs wait, and for how long the first has.

local model, step, backlogs = ARGV[3], tonumber(ARGV[4]), {}
for i = 5, #ARGV do
  local tenant = ARGV[i]
  local since = tenant == DEFAULT_TENANT and arrival(model, step, popped(model, queue_key(model, step, tenant)) + 1)
    or first_submitted(model, step, tenant) or now
  backlogs[#backlogs + 1] = {waiting_in(model, step, tenant), tostring(math.max(0, now - since))}
end
return backlogs
