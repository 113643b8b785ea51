-- Names the one server that may move a batch's results out of Redis, unless one was named. Returns its name.
local id = args.batch
if not field(id, 'status') then return false end
call('DEL', 'haloq:probe') -- see common.lua on a full Redis
call('HSETNX', batch_key(id), 'keeper', args.keeper)
return field(id, 'keeper')
