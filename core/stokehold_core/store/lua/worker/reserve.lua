-- Decide which results may be stored now. Their worker keeps the others, and asks again.
-- ARGV: lease, then for each job, oldest first: id, whose room it takes, its bytes, its chord or '',
-- and the seconds that it has waited.
-- Replies for each: 1 if room is reserved for it, 0 if it must wait, or why it must fail.

local RESULT_SHARE = 0.5 -- of the limit, since reading a result copies it
local CHORD_SHARE = 0.2 -- a chord holds each result twice, and then again in its body's message
local CHORD_PATIENCE_SECONDS = 60 -- nobody can read a chord to make room for it
local HELD_BACK_SECONDS = 3

local lease, limit = ARGV[3], select(2, memory())
local lasting_limit = math.max(limit, 2 ^ 23) -- Redis cannot work with less, so a lower one fails no job
local most_at_once = math.min(2 ^ 23, limit / 50) -- on their way in, results take room twice
local tenants, reserved = {}, 0

local function fits(tenant, bytes)
  if not is_short(bytes) then return true end
  if not tenant.ended then tenant.ended, tenant.unfinished = held_by(tenant.name) end
  local free, ended = limit - memory() - bytes, tenant.ended + tenant.reserved + bytes
  -- A tenant whose room is all taken by its queue must still drain that.
  return math.min(limit - free, ended + tenant.unfinished) <= HELD_PER_FREE_BYTE * free
    or ended * HELD_PER_FREE_BYTE <= free
end

local function may_pass(tenant, id, bytes)
  local message_bytes = call('HSTRLEN', key('held', lease), id) + call('STRLEN', key('body', id))
  if bytes + KEYS_BYTES <= message_bytes then return true end -- ending it frees memory
  if call('SISMEMBER', key('awaited', tenant.name), id) == 1 then return take_pass(tenant.name, id, bytes) end
  local job = not tenant.waits and has_subscriber(id) and load(id)
  return job and take_pass(tenant.name, id, bytes, job.started)
end

local function over(what, share)
  return string.format("%s over the limit of %.1f MiB, which is %d%% of Redis's maxmemory",
    what, share * lasting_limit / 2 ^ 20, 100 * share + 0.5)
end

local function decide(id, tenant, bytes, chord, waited)
  if bytes > RESULT_SHARE * lasting_limit then return over('the result is ' .. bytes .. ' bytes,', RESULT_SHARE) end
  local chord_bytes = chord and (call('GET', chord) or 0) + bytes
  if chord and (chord_bytes > CHORD_SHARE * lasting_limit or waited > CHORD_PATIENCE_SECONDS) then
    call('SET', chord, lasting_limit, 'EX', DAY) -- so that its other parts fail at once
    return over("this chord does not fit in Redis: its parts' results found no room, or are", CHORD_SHARE)
  end
  if reserved >= most_at_once then return 0 end
  local needed = chord and 2 * bytes + chord_bytes * 4 / 3 or allocated(bytes)
  make_room(needed)
  if (tenant.waits or not fits(tenant, needed)) and (chord or not may_pass(tenant, id, bytes)) then
    if not tenant.waits then
      call('ZADD', key('held-back'), now + HELD_BACK_SECONDS, tenant.name)
      call('ZREMRANGEBYSCORE', key('held-back'), '-inf', now)
      call('EXPIRE', key('held-back'), HELD_BACK_SECONDS)
    end
    tenant.waits = true -- or its small results would keep a large one out for ever
    return 0
  end
  if chord then call('SET', chord, chord_bytes, 'EX', DAY) end
  add(MEMORY, 'written', bytes)
  reserved, tenant.reserved = reserved + bytes, tenant.reserved + bytes
  return 1
end

local verdicts = {}
for i = 4, #ARGV, 5 do
  local name, chord = ARGV[i + 1], ARGV[i + 3] ~= '' and key('chord', ARGV[i + 3])
  tenants[name] = tenants[name] or {name = name, reserved = 0}
  verdicts[#verdicts + 1] = decide(ARGV[i], tenants[name], tonumber(ARGV[i + 2]), chord, tonumber(ARGV[i + 4]))
end
return reply(verdicts)
