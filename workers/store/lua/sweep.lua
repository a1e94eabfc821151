#!lua flags=allow-oom
-- Remove some files of a deleted model. Returns 1 while there may be more to remove.
local shard = redis.call('SRANDMEMBER', TRASH)
if not shard then return 0 end
local names = redis.call('SPOP', key(shard, 'files'), 2000)
if #names == 0 then
  redis.call('SREM', TRASH, shard)
else
  for index, name in ipairs(names) do names[index] = key(shard, 'file:' .. name) end
  redis.call('UNLINK', unpack(names))
end
return 1
