#!lua flags=allow-oom
-- Give up leases, to a named heir or to whoever wants them.
local heir = ARGV[1]
for at = 2, #ARGV, 2 do
  local shard = ARGV[at]
  if redis.call('HGET', LEASES, shard) == ARGV[at + 1] then
    if heir == '' then redis.call('HDEL', LEASES, shard) else redis.call('HSET', LEASES, shard, heir) end
    if heir ~= '' or redis.call('SISMEMBER', PENDING, shard) == 1 then wake_trainer(shard) end
  end
end
