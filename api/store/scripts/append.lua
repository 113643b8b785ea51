-- Adds the lines from position `first` on. Those that are already there are skipped, so a call may be
-- repeated. ARGV holds one record for each line, then the payloads. Returns the batch's length.
local id = args.batch
if not is_active(id) then return false end
local total = tonumber(field(id, 'total'))
if args.first > total then return total end

local queues = {}
for index, line in ipairs(args.lines) do
  local position = args.first + index - 1
  if position >= total then
    if line.route then
      call('HSET', batch_key(id, 'requests'), position, ARGV[1 + index])
      call('HSET', batch_key(id, 'routes'), position, cjson.encode(line.route))
      for _, digest in ipairs(line.route.payloads or {}) do
        call('HSETNX', batch_key(id, 'payloads'), digest, ARGV[1 + #args.lines + args.payloads[digest]])
        call('HINCRBY', batch_key(id, 'payload_uses'), digest, 1)
      end
      enqueue(id, position, line.route)
      queues[line.route.queue] = true
    else
      call('HSET', batch_key(id, 'results'), position, ARGV[1 + index])
      count(id, line.tally, 1)
    end
    total = position + 1
  end
end
call('HSET', batch_key(id), 'total', total)
for queue in pairs(queues) do
  call('SADD', batch_key(id, 'queues'), queue)
  offer(id, queue)
end
if field(id, 'status') == 'validating' then expire_later(id) end
return total
