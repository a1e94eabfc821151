#!lua flags=allow-oom
-- Keep a trainer, and with it all its leases, alive. Returns every live trainer's load, and the shards with a
-- backlog that are this trainer's or nobody's. A lifetime of zero says goodbye.
local trainer, lifetime_ms, load = ARGV[1], tonumber(ARGV[2]), ARGV[3]
if redis.call('SISMEMBER', RETIRED, trainer) == 1 then return false end
local now = now_ms()
redis.call('ZADD', TRAINERS, now + lifetime_ms, trainer)
redis.call('HSET', LOADS, trainer, load)
for _, dead in ipairs(redis.call('ZRANGEBYSCORE', TRAINERS, 0, now)) do
  redis.call('ZREM', TRAINERS, dead)
  redis.call('HDEL', LOADS, dead)
end
local work = {}
for _, shard in ipairs(redis.call('SMEMBERS', PENDING)) do
  local held_by, alive = holder(shard)
  if held_by == trainer or not alive then work[#work + 1] = shard end
end
return {redis.call('HGETALL', LOADS), work, redis.call('SCARD', TRASH)}
