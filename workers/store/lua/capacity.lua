#!lua flags=no-writes
-- The live trainers, and the memory in use with its limit.
return {redis.call('ZCOUNT', TRAINERS, now_ms(), '+inf'), memory()}
