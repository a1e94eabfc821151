#!lua flags=no-writes
-- How many trainers are alive.
return redis.call('ZCOUNT', TRAINERS, now_ms(), '+inf')
