-- Puts failed or unfinished requests back in the queue. A retry takes many calls, and until the `last`
-- the batch cannot complete. ARGV holds a new record for each request, or ''. Returns how many went back.
local id = args.batch
if not field(id, 'sealed') then return 0 end
call('HSET', batch_key(id), 'retrying', 1)
if not is_active(id) then
  call('HDEL', batch_key(id), 'deadline')
  start(id)
end

local requeued = 0
for index, line in ipairs(args.lines) do
  local request = line.request
  local result = call('HGET', batch_key(id, 'results'), request)
  local unchanged = (result and redis.sha1hex(result) or '') == line.result_sha1
  if unchanged and call('HEXISTS', batch_key(id, 'leased'), request) == 0
    and call('HEXISTS', batch_key(id, 'routes'), request) == 1 then
    local route = route_of(id, request)
    if not call('ZSCORE', batch_key(id, 'pending:' .. route.queue), request) then
      call('ZREM', batch_key(id, 'oversize:' .. route.queue), request)
      call('HDEL', batch_key(id, 'results'), request)
      count(id, line.tally, -1)
      route.strikes, route.needs = nil, nil
      call('HSET', batch_key(id, 'routes'), request, cjson.encode(route))
      enqueue(id, request, route)
      offer(id, route.queue)
      requeued = requeued + 1
    end
    if ARGV[1 + index] ~= '' then call('HSET', batch_key(id, 'requests'), request, ARGV[1 + index]) end
  end
end

if args.last then
  call('HDEL', batch_key(id), 'retrying')
  call('HSET', batch_key(id), 'resumed_at', now, 'done_before', done(id))
  complete_if_done(id)
end
return requeued
