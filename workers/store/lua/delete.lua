#!lua flags=allow-oom
-- Free a model's name and fence its trainer. Its files, which may be millions, are left to sweep.lua.
local name = ARGV[1]
local incarnation = redis.call('HGET', MODELS, name)
if not incarnation then return false end
wake_trainer(incarnation)
reserve(incarnation, integer(-(redis.call('HGET', key(incarnation, 'meta'), 'reserved') or 0)))
redis.call('HDEL', MODELS, name)
redis.call('HDEL', LEASES, incarnation)
redis.call('SREM', PENDING, incarnation)
redis.call('SREM', EXPIRING, name)
redis.call('SADD', TRASH, incarnation)
for part in string.gmatch('meta streams free_slots log bodies progress set_aside kept_heads receipts receipt_times snapshots', '%S+') do
  redis.call('UNLINK', key(incarnation, part))
end
announce(COMMITTED, incarnation)
return incarnation
