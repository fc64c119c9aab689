-- Replies every model's registration, and their names from the oldest registration to the newest.

return {call('HVALS', key('models')), call('ZRANGE', key('registered'), 0, -1)}
