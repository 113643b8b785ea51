-- Creates a batch, once for its key. Returns the id of the batch that holds the key.
-- With `reuse_seconds`, it takes the key over from a batch that is older than that, or was ended early.
local id = args.batch

local function may_reuse(holder)
  if not args.reuse_seconds then return true end
  local is_sound = is_active(holder) or field(holder, 'status') == 'completed'
  return is_sound and args.reuse_seconds > math.abs(now - field(holder, 'created_at'))
end

local holder = call('GET', 'haloq:key:' .. args.key)
if holder and (holder == id or may_reuse(holder)) then return holder end
call('SET', 'haloq:key:' .. args.key, id)
if holder then call('HDEL', batch_key(holder), 'key') end
call('HSET', batch_key(id), 'key', args.key, 'status', 'validating', 'total', 0, 'created_at', now,
  'submitted_at', args.submitted_at or now, 'priority', args.priority,
  'keep_seconds', args.keep_seconds, 'details', args.details)
if args.quiet then call('HSET', batch_key(id), 'quiet', 1) end
if args.window_seconds then
  call('HSET', batch_key(id), 'deadline', now + args.window_seconds)
  call('ZADD', DEADLINES, now + args.window_seconds, id)
end
call('ZADD', BATCHES, now, id)
call('SADD', 'haloq:active', id)
-- A submission that is never taken up again must not stay for ever.
expire_later(id)

-- Forget a few batches whose keys have expired.
for _, old in ipairs(call('ZRANDMEMBER', BATCHES, 4)) do
  if not field(old, 'status') then
    call('ZREM', BATCHES, old)
    call('SREM', 'haloq:active', old)
  end
end
return id
