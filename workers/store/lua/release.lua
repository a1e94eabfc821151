#!lua flags=allow-oom
-- Give up leases, to a named heir or to whoever wants them.
local heir = ARGV[1]
for at = 2, #ARGV, 2 do
  local incarnation = ARGV[at]
  if redis.call('HGET', LEASES, incarnation) == ARGV[at + 1] then
    if heir == '' then redis.call('HDEL', LEASES, incarnation) else redis.call('HSET', LEASES, incarnation, heir) end
    if heir ~= '' or redis.call('SISMEMBER', PENDING, incarnation) == 1 then wake_trainer(incarnation) end
  end
end
