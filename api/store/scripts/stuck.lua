-- Notes whether a batch has only lines left that are too long for every worker. Returns for how long it has.
local id = args.batch
if not (args.is_stuck and is_active(id)) then
  call('HDEL', batch_key(id), 'stuck_at')
  return '0'
end
call('HSETNX', batch_key(id), 'stuck_at', now)
return tostring(now - field(id, 'stuck_at'))
