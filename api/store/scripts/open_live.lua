-- Creates and starts a live call: a batch that is in no list, and ends by itself unless it is renewed.
-- ARGV holds its requests. Returns nothing if there are too many calls already.
local id = args.batch
if field(id, 'status') then return true end
if call('ZCOUNT', LIVE, now, '+inf') >= args.most_calls then return false end
call('HSET', batch_key(id), 'status', 'in_progress', 'total', #args.routes, 'sealed', 1, 'created_at', now,
  'submitted_at', now, 'priority', LIVE_PRIORITY, 'keep_seconds', args.seconds, 'details', '{}')
for index, route in ipairs(args.routes) do
  call('HSET', batch_key(id, 'requests'), index - 1, ARGV[1 + index])
  call('HSET', batch_key(id, 'routes'), index - 1, cjson.encode(route))
  call('SADD', batch_key(id, 'queues'), route.queue)
  enqueue(id, index - 1, route)
  -- Calls are served in the order of their coming.
  call('ZADD', 'haloq:ready:' .. route.queue, 'NX', call('INCR', 'haloq:fence') - LIVE_PRIORITY * TURNS_PER_PRIORITY, id)
end
call('ZADD', DEADLINES, now + args.seconds, id)
call('ZADD', LIVE, now + args.seconds, id)
tell_workers()
return true
