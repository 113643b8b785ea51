-- Celery's own pop can lose a message. So messages of `haloq.complete` go from their shared queue to a
-- worker's own in this one step, which also leases them. A message whose lease runs out is queued again.
-- Returns the id and size of each message that was moved, and the worker's ids that it no longer holds.
local HELD = 'haloq:tasks'

local function task_key(id)
  return 'haloq:task:' .. id
end

local function is_ours(id)
  return call('HGET', task_key(id), 'worker') == args.worker
end

local function forget(id)
  call('ZREM', HELD, id)
  call('DEL', task_key(id))
end

call('ZREM', HELD, '') -- a removal comes first, since finishing tasks is what frees a full Redis
for _, id in ipairs(args.finished) do
  if is_ours(id) then forget(id) end
end
for id, seconds in pairs(args.returned) do
  if is_ours(id) then
    call('HDEL', task_key(id), 'worker')
    call('ZADD', HELD, now + seconds, id)
  end
end
local lost = {}
for _, id in ipairs(args.held) do
  if is_ours(id) then call('ZADD', HELD, now + args.lease_seconds, id) else table.insert(lost, id) end
end
for _, id in ipairs(call('ZRANGEBYSCORE', HELD, '-inf', now, 'LIMIT', 0, 1000)) do
  call('RPUSH', args.queues[1], call('HGET', task_key(id), 'message'))
  forget(id)
end

local taken, bytes = {}, 0
for _, queue in ipairs(args.queues) do
  for _ = #taken + 1, args.tasks do
    local message = bytes < args.bytes and call('RPOP', queue)
    if not message then break end
    local has_id, id = pcall(function() return cjson.decode(message).headers.id .. '' end)
    -- A second message for a task that some worker holds is dropped.
    if not has_id or call('ZADD', HELD, 'NX', now + args.lease_seconds, id) == 1 then
      call('LPUSH', args.own_queue, message)
      call('EXPIRE', args.own_queue, args.own_queue_seconds)
      bytes = bytes + #message
      if has_id then
        call('HSET', task_key(id), 'worker', args.worker, 'message', message)
        table.insert(taken, { id, #message })
      end
    end
  end
end
return { taken, lost }
