-- Reads or changes a schedule. `action` names one of the functions below; docs/reference/stored-formats.md lists the keys.
local SCHEDULES, TOTALS, HISTORY = 'haloq:schedules', 'haloq:schedule_totals', 100

local function key(part)
  return 'haloq:schedule:' .. args.name .. (part and ':' .. part or '')
end

-- One firing runs, and one may wait for it. That one stands for any that come later.
local function add_firing(firing)
  if call('LLEN', key('unfinished')) > 1 then
    local waiting = cjson.decode(call('LINDEX', key('unfinished'), -1))
    local missed = firing.manual and 0 or firing.missed + 1
    waiting.missed = waiting.missed + missed
    call('LSET', key('unfinished'), -1, cjson.encode(waiting))
    call('HINCRBY', TOTALS, 'missed', missed)
    return waiting.number
  end
  firing.number = call('HINCRBY', key(), 'firings', 1)
  call('RPUSH', key('unfinished'), cjson.encode(firing))
  call('HINCRBY', TOTALS, 'firings', 1)
  call('HINCRBY', TOTALS, 'missed', firing.missed)
  return firing.number
end

local function is_in_charge()
  local first = call('LINDEX', key('unfinished'), 0)
  return call('GET', key('lock')) == args.scheduler and call('HGET', key(), 'id') == args.id
    and first and cjson.decode(first).number == args.number
end

local actions = {}

-- Not a MULTI, which a full Redis refuses even if it only reads.
function actions.state()
  return { call('HGETALL', key()), call('LRANGE', key('unfinished'), 0, -1), call('LRANGE', key('finished'), 0, -1) }
end

function actions.save()
  local is_new = call('HSETNX', key(), 'id', args.id)
  if call('HGET', key(), 'timetable') ~= args.timetable then
    call('HSET', key(), 'timetable', args.timetable, 'next_due', args.next_due, 'next_due_set_at', now)
  end
  call('HSET', key(), 'schedule', ARGV[2])
  call('SADD', SCHEDULES, args.name)
  return is_new
end

function actions.remove()
  for _, part in ipairs({ 'unfinished', 'finished', 'fired', 'done', 'plan', 'lock' }) do call('UNLINK', key(part)) end
  call('DEL', key())
  call('SREM', SCHEDULES, args.name)
end

-- The scheduler `name` counts as running until `ends_at`.
function actions.announce()
  call('ZREMRANGEBYSCORE', 'haloq:schedulers', '-inf', now)
  call('ZADD', 'haloq:schedulers', args.ends_at, args.name)
end

-- Of all the schedulers that saw the same next due time, the first moves it on and makes the firing.
function actions.advance()
  if tonumber(call('HGET', key(), 'next_due')) ~= args.seen or call('HGET', key(), 'timetable') ~= args.timetable then
    return
  end
  call('HSET', key(), 'next_due', args.next_due, 'next_due_set_at', args.now)
  -- After a clock was set back, a due time comes round again.
  if args.due and call('ZADD', key('fired'), 'NX', args.due, args.due) == 1 then
    call('ZREMRANGEBYRANK', key('fired'), 0, -1001)
    add_firing({ due = args.due, missed = args.missed })
  end
end

function actions.run_now()
  if call('EXISTS', key()) == 0 then return false end
  if args.everything then call('UNLINK', key('done')) end
  return add_firing({ due = math.floor(now), missed = 0, manual = true })
end

-- Takes or renews the right to carry out the schedule's firings.
function actions.lock()
  local holder = call('GET', key('lock'))
  if (holder and holder ~= args.scheduler) or call('EXISTS', key()) == 0 then return false end
  return call('SET', key('lock'), args.scheduler, 'PX', args.milliseconds)
end

function actions.unlock()
  if call('GET', key('lock')) == args.scheduler then call('DEL', key('lock')) end
end

function actions.plan()
  if not is_in_charge() then return false end
  if call('EXISTS', key('plan')) == 0 then call('SET', key('plan'), ARGV[2]) end
  return call('GET', key('plan'))
end

function actions.report()
  if not is_in_charge() then return false end
  return call('HSET', key(), 'problem', args.problem)
end

function actions.mark_done()
  if not is_in_charge() then return false end
  for subject, version in pairs(args.versions) do call('HSET', key('done'), subject, version) end
  return true
end

function actions.finish()
  if not is_in_charge() then return false end
  local firing = cjson.decode(call('LPOP', key('unfinished')))
  firing.outcome = cjson.decode(ARGV[2])
  call('LPUSH', key('finished'), cjson.encode(firing))
  call('LTRIM', key('finished'), 0, HISTORY - 1)
  call('UNLINK', key('plan'))
  call('HDEL', key(), 'problem')
  announce('firing.' .. firing.outcome.status,
    { id = args.name .. '/' .. firing.number, schedule = args.name, number = firing.number, outcome = firing.outcome })
  if firing.outcome.status == 'failed' then call('HINCRBY', TOTALS, 'failed', 1) end
  return true
end

-- Only a scheduler can move its firing's results out of a full Redis, so it must get that far: see common.lua.
local NEEDS_NO_ROOM = { announce = 1, advance = 1, lock = 1, report = 1, mark_done = 1 }
if NEEDS_NO_ROOM[args.action] then call('DEL', 'haloq:probe') end
return actions[args.action]()
