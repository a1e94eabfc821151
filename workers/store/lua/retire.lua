#!lua flags=allow-oom
-- Fence every known trainer for good. Those of a killed service can outlive it by some seconds.
for _, trainer in ipairs(redis.call('ZRANGE', TRAINERS, 0, -1)) do redis.call('SADD', RETIRED, trainer) end
redis.call('EXPIRE', RETIRED, 3600)
redis.call('DEL', TRAINERS, LOADS, LEASES)
