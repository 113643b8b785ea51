-- Leases requests of `batch`, or else of the highest in priority, and among equals the one served longest ago.
-- Returns nothing if no request suits the worker. With no room for requests, it returns the id and priority.

local function fitting_oversize(id, queue, limit)
  return call('ZRANGEBYSCORE', batch_key(id, 'oversize:' .. queue), '-inf', args.context, 'LIMIT', 0, limit)
end

local function has_fitting(id, queue)
  return call('EXISTS', batch_key(id, 'pending:' .. queue)) == 1 or fitting_oversize(id, queue, 1)[1]
end

local function first_in_line(queue)
  local ready, rank = 'haloq:ready:' .. queue, 0
  if args.batch then
    local turn = call('ZSCORE', ready, args.batch)
    return turn and has_fitting(args.batch, queue) and args.batch, tonumber(turn)
  end
  while true do
    local id, turn = unpack(call('ZRANGE', ready, rank, rank, 'WITHSCORES'))
    if not id then return end
    if has_fitting(id, queue) then
      return id, tonumber(turn)
    elseif call('EXISTS', batch_key(id, 'oversize:' .. queue)) == 1 then
      rank = rank + 1
    else
      call('ZREM', ready, id)
    end
  end
end

-- A worker without vision can only fail requests with images, so it leaves them to any that has it.
for _, name in ipairs(args.image_queues) do
  if args.vision or call('EXISTS', 'haloq:vision:' .. name) == 0 then table.insert(args.queues, name) end
end

local id, queue, best_turn
for _, name in ipairs(args.queues) do
  local candidate, turn = first_in_line(name)
  if candidate and (not id or turn < best_turn) then id, queue, best_turn = candidate, name, turn end
end
if not id then return false end
if args.requests == 0 then return { id, field(id, 'priority') } end

local number = call('INCR', 'haloq:fence')
local lease = id .. ':' .. string.format('%d', number) .. ':' .. args.worker
local waiting = batch_key(id, 'oversize:' .. queue)
local candidates = fitting_oversize(id, queue, args.requests)
if not candidates[1] then
  waiting = batch_key(id, 'pending:' .. queue)
  candidates = call('ZRANGE', waiting, 0, args.requests + args.group_requests - 1)
end

-- Requests with a common prefix have the same order. They stay together, even past the room asked for.
local taken, payloads, seen = {}, {}, {}
local tokens, bytes, group, group_size = 0, 0, nil, 0
for _, request in ipairs(candidates) do
  local route = route_of(id, request)
  local size, unseen = call('HSTRLEN', batch_key(id, 'requests'), request), {}
  for _, digest in ipairs(route.payloads or {}) do
    if not seen[digest] then
      size = size + call('HSTRLEN', batch_key(id, 'payloads'), digest)
      table.insert(unseen, digest)
    end
  end
  if bytes >= args.bytes and (route.order ~= group or unseen[1]) then break end
  local has_room = #taken < args.requests and tokens < args.tokens
  if route.order == group and (has_room or group_size < args.group_requests) then
    group_size = group_size + 1
    route.tokens = route.tokens - (route.shared or 0)
  elseif has_room then
    group, group_size = route.order, 1
  else
    break
  end

  tokens, bytes = tokens + route.tokens, bytes + size
  call('ZREM', waiting, request)
  call('HSET', batch_key(id, 'leased'), request, lease)
  call('SADD', lease_key(lease), request)
  local record = call('HGET', batch_key(id, 'requests'), request)
  table.insert(taken, { request, record, route.tokens, route.strikes or 0 })
  for _, digest in ipairs(unseen) do
    seen[digest] = true
    table.insert(payloads, { digest, call('HGET', batch_key(id, 'payloads'), digest) })
  end
end

call('ZADD', LEASES, now + args.lease_seconds, lease)
call('ZADD', 'haloq:ready:' .. queue, number - field(id, 'priority') * TURNS_PER_PRIORITY, id)
if not field(id, 'started_at') then call('HSET', batch_key(id), 'started_at', now, 'done_before', done(id)) end
return { lease, field(id, 'submitted_at'), taken, payloads }
