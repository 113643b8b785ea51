-- Says that events are wanted, and takes the one that has been due longest. It is due again unless it is settled.
call('DEL', 'haloq:probe') -- see common.lua on a full Redis, which a server must be able to start on
local event = call('ZRANGEBYSCORE', EVENTS, '-inf', now, 'LIMIT', 0, 1)[1]
if event then
  call('ZREM', EVENTS, event)
  call('ZADD', EVENTS, now + args.lease_seconds, event)
end
if call('TTL', EVENTS_WANTED) < args.wanted_seconds - 3600 then call('SET', EVENTS_WANTED, 1, 'EX', args.wanted_seconds) end
return event and { event, tostring(now) } or false
