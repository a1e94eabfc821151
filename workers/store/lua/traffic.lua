#!lua flags=allow-oom
-- Add one batch of a gateway's counts, unless it was added before. A full Redis is when refusals matter most.
local totals, gateway, batch = ARGV[1], ARGV[2], ARGV[3]
if redis.call('SET', totals .. ':' .. gateway, batch, 'EX', 3600, 'GET') == batch then return end
for at = 4, #ARGV, 2 do redis.call('HINCRBY', totals, ARGV[at], ARGV[at + 1]) end
