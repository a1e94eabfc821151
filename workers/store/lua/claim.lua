#!lua flags=allow-oom
-- Take a model that no other live trainer holds. The new token fences all earlier holders, this trainer included.
local incarnation, trainer, lease = ARGV[1], ARGV[2], ARGV[3]
local state = redis.call('HMGET', key(incarnation, 'meta'), 'name', 'trained_spec', 'suspicion')
local held_by, alive = holder(incarnation)
if not state[2] or (alive and held_by ~= trainer) or not redis.call('ZSCORE', TRAINERS, trainer) then return false end
redis.call('HSET', LEASES, incarnation, lease)
redis.call('HSET', key(incarnation, 'meta'), 'claimed_in', history())
return {(held_by ~= '' and held_by ~= trainer) and 1 or 0, unpack(state)}
