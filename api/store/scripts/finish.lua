-- Stores results and moves the counters, for those requests that their lease still holds.
-- ARGV holds the results. Returns 1 or 0 for each.
if args.past_limit then call('DEL', 'haloq:probe') end -- see common.lua on a full Redis
local stored, batches = {}, {}
for index, line in ipairs(args.lines) do
  local id, request = batch_of(line.lease), line.request
  stored[index] = 0
  if holds(line.lease, request) then
    call('HSET', batch_key(id, 'results'), request, ARGV[1 + index])
    count(id, line.tally, 1)
    unlease(line.lease, request)
    if not line.keep_request then free_request(id, request) end
    stored[index], batches[id] = 1, true
  end
end
for id in pairs(batches) do complete_if_done(id) end
return stored
