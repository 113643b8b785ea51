-- Gives results to requests that wait in one of a batch's sorted sets. ARGV holds the results.
local id = args.batch
call('HDEL', batch_key(id), 'stuck_at')
for index, line in ipairs(args.lines) do
  local waiting = batch_key(id, args.part)
  if call('ZSCORE', waiting, line.request) then
    call('HSET', batch_key(id, 'results'), line.request, ARGV[1 + index])
    call('ZREM', waiting, line.request)
    count(id, line.tally, 1)
  end
end
if is_active(id) then complete_if_done(id) end
