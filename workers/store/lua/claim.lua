#!lua flags=allow-oom
-- Take a shard that no other live trainer holds. The new token fences all earlier holders, this trainer included.
local shard, trainer, lease = ARGV[1], ARGV[2], ARGV[3]
local state = redis.call('HMGET', key(shard, 'meta'), 'name', 'trained_spec', 'suspicion')
local held_by, alive = holder(shard)
if not state[2] or (alive and held_by ~= trainer) or not redis.call('ZSCORE', TRAINERS, trainer) then return false end
redis.call('HSET', LEASES, shard, lease)
redis.call('HSET', key(shard, 'meta'), 'claimed_in', history())
return {(held_by ~= '' and held_by ~= trainer) and 1 or 0, unpack(state)}
