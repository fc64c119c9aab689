-- One step of the search for the place in a queue where the jobs since a given time begin.
-- ARGV: model, step, tenant, that time; then two tickets that the place lies between, or none at first.
-- Replies: the two tickets, half as far apart. Every job up to the first one is older.

local model, step, tenant, earliest = ARGV[3], tonumber(ARGV[4]), ARGV[5], tonumber(ARGV[6])
local queue = queue_key(model, step, tenant)
local taken = popped(model, queue)
local low, high = tonumber(ARGV[7]) or taken, tonumber(ARGV[8]) or taken + call('LLEN', queue)
local middle = math.floor((low + high) / 2)

local message = middle > taken and call('LINDEX', queue, taken - middle)
local id = message and identify(message)
local job = id and load(id)
-- A job that was handed back may stand behind a newer one, so it says nothing of those ahead of it.
local is_in_order = job and job.attempts == 0 and job.ticket == middle
local submitted = is_in_order and job.at or id and not job and arrival(model, step, middle)
if submitted and submitted < earliest then return {middle, high} end
return {low, middle}
