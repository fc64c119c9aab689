-- Make models known. Its caller repeats this for as long as it runs, since Redis may be wiped.
-- ARGV: by name (JSON), each one's registration and when the caller first sent it, or '' for now.
-- Replies the time. The newest registration stands, owns its aliases, and undoes an earlier removal.

local time = string.format('%.6f', now)

for name, entry in pairs(cjson.decode(ARGV[3])) do
  local registration, since = entry[1], entry[2] ~= '' and entry[2] or time
  local removed_at = tonumber(call('ZSCORE', key('removed'), name)) or 0
  if tonumber(since) > removed_at then
    local stored = call('HGET', key('models'), name)
    local is_newest = tonumber(since) >= (tonumber(call('ZSCORE', key('registered'), name)) or 0)
    if stored ~= registration and (is_newest or not stored) then call('HSET', key('models'), name, registration) end
    call('ZADD', key('registered'), 'GT', since, name)
    call('ZREM', key('removed'), name)
  end
end
return time
