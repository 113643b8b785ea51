-- Creates and starts a live call: a batch that is in no list, and ends by itself unless it is renewed.
-- ARGV holds its requests, then their payloads. Returns nothing if there are too many calls already.
local id = args.batch
if field(id, 'status') then return true end
if call('ZCOUNT', LIVE, now, '+inf') >= args.most_calls then return false end
call('HSET', batch_key(id), 'status', 'in_progress', 'total', #args.routes, 'sealed', 1, 'created_at', now,
  'submitted_at', now, 'priority', LIVE_PRIORITY, 'keep_seconds', args.seconds, 'details', '{}')
for index, route in ipairs(args.routes) do
  call('HSET', batch_key(id, 'requests'), index - 1, ARGV[1 + index])
  call('HSET', batch_key(id, 'routes'), index - 1, cjson.encode(route))
  for _, digest in ipairs(route.payloads) do call('HINCRBY', batch_key(id, 'payload_uses'), digest, 1) end
  call('SADD', batch_key(id, 'queues'), route.queue)
  enqueue(id, index - 1, route)
  -- Calls are served in the order of their coming.
  call('ZADD', 'haloq:ready:' .. route.queue, 'NX', call('INCR', 'haloq:fence') - LIVE_PRIORITY * TURNS_PER_PRIORITY, id)
end
for index, digest in ipairs(args.payloads) do
  call('HSET', batch_key(id, 'payloads'), digest, ARGV[1 + #args.routes + index])
end
call('ZADD', DEADLINES, now + args.seconds, id)
call('ZADD', LIVE, now + args.seconds, id)
tell_workers()
return true
