#!lua flags=allow-oom
-- Remove some files of a deleted model. Returns 1 while there may be more to remove.
local incarnation = redis.call('SRANDMEMBER', TRASH)
if not incarnation then return 0 end
local names = redis.call('SPOP', key(incarnation, 'files'), 2000)
if #names == 0 then
  redis.call('SREM', TRASH, incarnation)
else
  for index, name in ipairs(names) do names[index] = key(incarnation, 'file:' .. name) end
  redis.call('UNLINK', unpack(names))
end
return 1
