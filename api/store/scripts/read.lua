-- Reads lines of a batch: those at `positions`, the `count` from position `first` on, or else any that have results.
-- It stops early once it has `bytes`. Returns nothing if the batch is gone, or else when it ended and a position,
-- result and request for each line. Only a line with no result gets its request, unless `requests` is 'all'.
local id = args.batch
if not field(id, 'status') then return false end
local results, requests = batch_key(id, 'results'), batch_key(id, 'requests')

local positions = args.positions or args.first and {} or call('HRANDFIELD', results, args.count)
for index = 1, args.first and args.count or 0 do positions[index] = args.first + index - 1 end

local lines, bytes = {}, 0
for _, position in ipairs(positions) do
  local result = call('HGET', results, position)
  local is_wanted = args.requests == 'all' or (args.requests and not result)
  local request = is_wanted and call('HGET', requests, position) or false
  table.insert(lines, { tonumber(position), result, request })
  bytes = bytes + #(result or '') + #(request or '')
  if bytes >= args.bytes then break end
end
return { field(id, 'finished_at'), lines }
