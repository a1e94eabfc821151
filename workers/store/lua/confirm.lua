#!lua flags=no-writes
-- Fail unless a lease still holds.
local shard, lease = ARGV[1], ARGV[2]
if not holds(shard, lease) then return redis.error_reply('LEASE ' .. shard) end
