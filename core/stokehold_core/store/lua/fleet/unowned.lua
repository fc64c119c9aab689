-- Find queues that hold messages and belong to no model, such as one that a producer misspelt.
-- Replies for each: the model's name, and how many messages wait.

-- Redis has no list of queues, so each call searches this many more of its keys.
local KEYS_SEARCHED = 1000
local MAX_QUEUES = 100

local function is_owned(model) return call('HEXISTS', key('models'), model) == 1 end

local cursor = call('GET', key('scan')) or '0'
local page = call('SCAN', cursor, 'MATCH', 'stokehold.*', 'COUNT', KEYS_SEARCHED, 'TYPE', 'list')
if tostring(page[1]) ~= cursor then call('SET', key('scan'), page[1]) end
for _, inbox in ipairs(page[2]) do
  local model = string.match(inbox, '^stokehold%.([^\6]*)')
  if not is_owned(model) then call('SADD', key('unowned'), model) end
end

local queues = {}
for _, model in ipairs(call('SRANDMEMBER', key('unowned'), MAX_QUEUES)) do
  local messages = is_owned(model) and 0 or waiting(model)
  if messages > 0 then
    queues[#queues + 1] = {model, messages}
  else
    call('SREM', key('unowned'), model)
  end
end
return queues
