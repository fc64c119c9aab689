-- Record what a supervisor knows. It may write when Redis is full, so that the cause can be seen.
-- ARGV: workers (JSON), seconds that a worker's entry stands, names of workers gone.

local function note_death(model, death)
  local stored = call('HGET', model, 'last_death')
  if not stored or cjson.decode(stored).time < cjson.decode(death).time then call('HSET', model, 'last_death', death) end
end

-- A worker that is reported again was only out of reach.
local function clear_vanished(model, name)
  local entry = call('HGET', model, 'vanished')
  if entry and cjson.decode(string.match(entry, ' (.*)')).name == name then call('HDEL', model, 'vanished') end
end

for _, worker in ipairs(cjson.decode(ARGV[3])) do
  local model, entry = key('model', worker.model), string.format('%.3f ', now + ARGV[4]) .. worker.status
  if call('HSET', key('workers'), worker.name, entry) == 1 then clear_vanished(model, worker.name) end
  for field, value in pairs(worker.facts) do call('HSET', model, field, value) end
  if worker.death then note_death(model, worker.death) end
end
for i = 5, #ARGV do
  local entry = call('HGET', key('workers'), ARGV[i])
  if entry then call('HDEL', key('model', cjson.decode(string.match(entry, ' (.*)')).model), 'drained:' .. ARGV[i]) end
  call('HDEL', key('workers'), ARGV[i])
end
return true
