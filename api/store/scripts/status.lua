-- Returns the time, the batch's fields, how many requests are leased, what waits in each of its queues,
-- how far each worker is with its prompts, and why Redis refuses writes if it does.
local id = args.batch
local probe = redis.pcall('SET', 'haloq:probe', '', 'XX') -- a write that changes nothing
local refusal = type(probe) == 'table' and probe.err or ''
if refusal == '' or string.find(refusal, 'OOM') then expire_overdue_batches() end

local running, prefills = call('HLEN', batch_key(id, 'leased')), {}
for _, worker in ipairs(running > 0 and call('HKEYS', batch_key(id, 'prefills')) or {}) do
  if string.find(call('GET', 'haloq:worker:' .. worker) or '', id, 1, true) then -- it still has some in hand
    table.insert(prefills, call('HGET', batch_key(id, 'prefills'), worker))
  end
end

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
return { tostring(now), call('HGETALL', batch_key(id)), running, lengths, prefills, refusal }
