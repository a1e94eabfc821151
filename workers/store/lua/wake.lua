#!lua flags=allow-oom
-- Have a trainer look at a shard whose files await a migration, though it may have no backlog.
local shard = ARGV[1]
if redis.call('EXISTS', key(shard, 'meta')) == 1 then
  redis.call('SADD', PENDING, shard)
  wake_trainer(shard)
end
