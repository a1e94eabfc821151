#!lua flags=no-writes
-- The next entries of a shard's log: each one's id, head and progress.
local shard, lease, first, count = unpack(ARGV)
if not holds(shard, lease) then return redis.error_reply('LEASE ' .. shard) end
local entries, progress = {}, key(incarnation_of(shard), 'progress')
for index, entry in ipairs(redis.call('XRANGE', key(shard, 'log'), first, '+', 'COUNT', count)) do
  local number = string.match(entry[1], '^%d+')
  entries[index] = {number, entry[2][2], redis.call('HGET', progress, number)}
end
return entries
