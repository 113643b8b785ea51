-- Stands before every script. ARGV[1] is a JSON object; further arguments are binary values.
-- docs/reference/stored-formats.md lists the keys. Only commands of Redis 6.2 are used.
--
-- A full Redis refuses a script only at its first write, and never refuses a removal. So the scripts
-- that must work when it is full (renew, cancel, delete) remove something first.
--
-- Redis 8 counts Lua's garbage as used memory, and is slow to collect it: a few large calls would fill it.
if collectgarbage('count') > 1024 then collectgarbage() end
local args = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local BATCHES, LEASES, DEADLINES = 'haloq:batches', 'haloq:leases', 'haloq:deadlines'
local LINE_PARTS = { 'requests', 'routes', 'results', 'payloads', 'payload_uses', 'deltas', 'prefills' }
local TURNS_PER_PRIORITY = 1e12
local EVENTS, EVENTS_WANTED, MOST_EVENTS = 'haloq:events', 'haloq:events_wanted', 10000
local LIVE, LIVE_PRIORITY = 'haloq:live', 200

local function batch_key(id, part)
  return 'haloq:batch:' .. id .. (part and ':' .. part or '')
end

local function field(id, name)
  return call('HGET', batch_key(id), name)
end

local function is_active(id)
  local status = field(id, 'status')
  return status == 'validating' or status == 'in_progress'
end

local function route_of(id, request)
  return cjson.decode(call('HGET', batch_key(id, 'routes'), request))
end

local function for_each_key(id, action)
  for _, part in ipairs(LINE_PARTS) do action(batch_key(id, part)) end
  for _, queue in ipairs(call('SMEMBERS', batch_key(id, 'queues'))) do
    action(batch_key(id, 'pending:' .. queue))
  end
  action(batch_key(id, 'queues'))
  local key = field(id, 'key')
  if key then action('haloq:key:' .. key) end
  action(batch_key(id))
end

local function expire_later(id)
  local seconds = field(id, 'keep_seconds')
  for_each_key(id, function(key) call('EXPIRE', key, seconds) end)
end

-- Shows a batch to the workers that serve a queue. Among its priority, it goes before the one served last.
local function offer(id, queue)
  if field(id, 'status') == 'in_progress' then
    local turn = (call('GET', 'haloq:fence') or 0) - 0.5 - field(id, 'priority') * TURNS_PER_PRIORITY
    call('ZADD', 'haloq:ready:' .. queue, 'NX', string.format('%.1f', turn), id)
  end
end

local function enqueue(id, request, route)
  if route.needs then
    call('ZADD', batch_key(id, 'oversize:' .. route.queue), route.needs, request)
  else
    call('ZADD', batch_key(id, 'pending:' .. route.queue), route.order, request)
  end
end

local function free_request(id, request)
  for _, digest in ipairs(route_of(id, request).payloads or {}) do
    if call('HINCRBY', batch_key(id, 'payload_uses'), digest, -1) == 0 then
      call('HDEL', batch_key(id, 'payloads'), digest)
      call('HDEL', batch_key(id, 'payload_uses'), digest)
    end
  end
  call('HDEL', batch_key(id, 'requests'), request)
  call('HDEL', batch_key(id, 'routes'), request)
end

local function done(id)
  return (field(id, 'succeeded') or 0) + (field(id, 'failed') or 0)
end

local function count(id, tally, sign)
  for name, amount in pairs(tally) do
    if amount ~= 0 then call('HINCRBY', batch_key(id), name, sign * amount) end
  end
end

-- A lease is named BATCH:FENCING-NUMBER:WORKER.
local function lease_key(lease)
  return 'haloq:lease:' .. lease
end

local function batch_of(lease)
  return string.match(lease, '^[^:]+')
end

local function holds(lease, request)
  return call('SISMEMBER', lease_key(lease), request) == 1
end

local function unlease(lease, request)
  call('HDEL', batch_key(batch_of(lease), 'leased'), request)
  call('SREM', lease_key(lease), request)
  if call('EXISTS', lease_key(lease)) == 0 then call('ZREM', LEASES, lease) end
end

local function hand_back(lease, request, route)
  unlease(lease, request)
  call('INCR', 'haloq:retries')
  enqueue(batch_of(lease), request, route)
  offer(batch_of(lease), route.queue)
end

-- That a live call has come, or that work is no longer wanted. Workers also look by themselves, so Redis may forbid it.
local function tell_workers()
  redis.pcall('PUBLISH', 'haloq:wake', '')
end

-- For the webhook. The event is stored with the change that it tells of, so no crash can lose it.
local function announce(kind, data)
  if call('EXISTS', EVENTS_WANTED) == 0 then return end
  local id = 'evt_' .. redis.sha1hex(kind .. data.id .. clock[1] .. clock[2])
  local event = { id = id, object = 'event', type = kind, created_at = tonumber(clock[1]), data = data }
  call('ZADD', EVENTS, now, cjson.encode(event))
  if call('ZCARD', EVENTS) > MOST_EVENTS then call('ZPOPMAX', EVENTS) end
end

-- Results stay. Unfinished requests stay too, in no queue, for a retry.
local function stop(id, status)
  call('ZREM', DEADLINES, id)
  for _, lease in ipairs(call('HVALS', batch_key(id, 'leased'))) do
    call('ZREM', LEASES, lease)
    call('DEL', lease_key(lease))
  end
  call('DEL', batch_key(id, 'leased'), batch_key(id, 'prefills'))
  for _, queue in ipairs(call('SMEMBERS', batch_key(id, 'queues'))) do
    call('ZREM', 'haloq:ready:' .. queue, id)
    call('UNLINK', batch_key(id, 'pending:' .. queue), batch_key(id, 'oversize:' .. queue))
  end
  call('HSET', batch_key(id), 'status', status, 'finished_at', now)
  if call('SREM', 'haloq:active', id) == 1 and not field(id, 'quiet') then announce('batch.' .. status, { id = id }) end
  if call('ZREM', LIVE, id) == 1 then call('XADD', batch_key(id, 'deltas'), '*', 'end', status) end
  if status ~= 'completed' then tell_workers() end
  expire_later(id)
end

local function complete_if_done(id)
  if field(id, 'sealed') and not field(id, 'retrying') and tonumber(field(id, 'total')) == done(id) then
    stop(id, 'completed')
  end
end

local function start(id)
  for_each_key(id, function(key) call('PERSIST', key) end)
  call('HSET', batch_key(id), 'status', 'in_progress')
  call('HDEL', batch_key(id), 'finished_at')
  call('SADD', 'haloq:active', id)
  for _, queue in ipairs(call('SMEMBERS', batch_key(id, 'queues'))) do offer(id, queue) end
end

local function expire_overdue_batches()
  for _, id in ipairs(call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'LIMIT', 0, 100)) do
    call('ZREM', DEADLINES, id)
    if is_active(id) then stop(id, 'expired') end
  end
end
