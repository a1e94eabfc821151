#!lua flags=no-writes
-- The next entries of a model's log: each one's id, head and progress.
local incarnation, lease, first, count = unpack(ARGV)
if not holds(incarnation, lease) then return redis.error_reply('LEASE ' .. incarnation) end
local entries = {}
for index, entry in ipairs(redis.call('XRANGE', key(incarnation, 'log'), first, '+', 'COUNT', count)) do
  local number = string.match(entry[1], '^%d+')
  entries[index] = {number, entry[2][2], redis.call('HGET', key(incarnation, 'progress'), number)}
end
return entries
