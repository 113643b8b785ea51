-- Frees the results of finished lines, and their requests. `kind` notes that all of that kind are gone.
-- `moved_to` says where else they are kept. A line that a retry has meanwhile taken back is then left alone.
local id = args.batch
for _, request in ipairs(args.requests) do
  local is_free = call('HDEL', batch_key(id, 'results'), request) == 1 or not args.moved_to
  if is_free and call('HEXISTS', batch_key(id, 'routes'), request) == 1 then free_request(id, request) end
end
if field(id, 'status') then
  if args.kind then call('HSET', batch_key(id), 'discarded:' .. args.kind, 1) end
  if args.moved_to then call('HSET', batch_key(id), 'moved_to', args.moved_to) end
end
