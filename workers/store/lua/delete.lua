#!lua flags=allow-oom
-- Free a model's name and fence its trainers. Its files, which may be millions, are left to sweep.lua.
local name = ARGV[1]
local incarnation = redis.call('HGET', MODELS, name)
if not incarnation then return false end
reserve(incarnation, integer(-(redis.call('HGET', key(incarnation, 'meta'), 'reserved') or 0)))
redis.call('HDEL', MODELS, name)
redis.call('SREM', EXPIRING, name)
for _, shard in ipairs(shards_of(incarnation)) do
  wake_trainer(shard)
  redis.call('HDEL', LEASES, shard)
  redis.call('SREM', PENDING, shard)
  redis.call('SADD', TRASH, shard)
  redis.call('UNLINK', key(shard, 'meta'), key(shard, 'log'))
end
for part in string.gmatch('streams free_slots bodies progress set_aside kept_heads receipts receipt_times snapshots', '%S+') do
  redis.call('UNLINK', key(incarnation, part))
end
announce(COMMITTED, incarnation)
return incarnation
