-- Returns the time, the batch's fields, how many requests are leased, and what waits in each of its queues.
local id = args.batch
expire_overdue_batches()
local lengths = {}
for _, queue in ipairs(call('SRANDMEMBER', batch_key(id, 'queues'), 100)) do
  local oversize = batch_key(id, 'oversize:' .. queue)
  table.insert(lengths, {
    queue,
    call('ZCARD', batch_key(id, 'pending:' .. queue)),
    call('ZCARD', oversize),
    call('ZRANGE', oversize, -1, -1, 'WITHSCORES')[2] or 0,
  })
end
return { tostring(now), call('HGETALL', batch_key(id)), call('HLEN', batch_key(id, 'leased')), lengths }
