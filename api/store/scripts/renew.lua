-- A worker's heartbeat. Renews its leases and its record, then reconciles for everyone: the requests of
-- overdue leases go back to the queue. Returns those of its leases that the worker has lost.
local WORKERS, record = 'haloq:workers', 'haloq:worker:' .. args.worker
local expiry = now + args.lease_seconds

call('ZREMRANGEBYSCORE', WORKERS, '-inf', now)
call('ZADD', WORKERS, expiry, args.worker)
call('SET', record, args.record, 'EX', math.ceil(args.lease_seconds))
-- These outlast a worker that signs off, so that images wait while it restarts.
for _, queue in ipairs(args.vision_queues) do
  call('SET', 'haloq:vision:' .. queue, 1, 'EX', math.ceil(args.lease_seconds))
end
expire_overdue_batches()

-- On a slow link, a lease may need renewing before its worker has even received it.
for _, id in ipairs(args.claiming) do
  for _, lease in ipairs(call('HVALS', batch_key(id, 'leased'))) do
    if string.match(lease, '^[^:]+:%d+:(.*)') == args.worker then call('ZADD', LEASES, expiry, lease) end
  end
end

local lost = {}
for _, lease in ipairs(args.leases) do
  if call('ZSCORE', LEASES, lease) then call('ZADD', LEASES, expiry, lease) else table.insert(lost, lease) end
  call('HDEL', batch_key(batch_of(lease), 'prefills'), args.worker)
end
for id, prefill in pairs(args.prefills) do
  if is_active(id) then call('HSET', batch_key(id, 'prefills'), args.worker, prefill) end
end

for _, lease in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, 1000)) do
  for _, request in ipairs(call('SMEMBERS', lease_key(lease))) do
    hand_back(lease, request, route_of(batch_of(lease), request))
  end
  call('ZREM', LEASES, lease)
end
return lost
