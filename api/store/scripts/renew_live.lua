-- Says that someone still waits for a live call. Returns its status.
local id = args.batch
if call('ZREM', LIVE, id) == 1 then
  call('ZADD', LIVE, now + args.seconds, id)
  call('ZADD', DEADLINES, now + args.seconds, id)
end
return field(id, 'status')
