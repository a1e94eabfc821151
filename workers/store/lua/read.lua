#!lua flags=no-writes
-- Ranges of files as of one moment. If a stream is named, only while its slot is still its own.
local shard, stream, slot = ARGV[1], ARGV[2], ARGV[3]
if stream ~= '' and redis.call('ZSCORE', key(incarnation_of(shard), 'streams'), stream) ~= slot then return false end
local prefix, parts = key(shard, 'file:'), {}
for at = 4, #ARGV, 3 do
  parts[#parts + 1] = redis.call('GETRANGE', prefix .. ARGV[at], ARGV[at + 1], ARGV[at + 2])
end
return parts
