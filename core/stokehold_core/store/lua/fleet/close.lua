-- Refuse a model's new jobs, and keep those that it has. A newer registration opens it again.
-- ARGV: the model. Replies how many of its jobs wait or run, and how many more are not yet due.

local model = ARGV[3]
call('ZADD', key('removed'), string.format('%.6f', now), model)
return {waiting(model) + running(model), call('ZCOUNT', key('delayed', model), now, '+inf')}
