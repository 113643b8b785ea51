-- Adds new text to the streams of live calls, for the requests that their lease still holds.
for index, line in ipairs(args.lines) do
  if holds(line.lease, line.request) then
    call('XADD', batch_key(batch_of(line.lease), 'deltas'), '*', line.request, ARGV[1 + index])
  end
end
