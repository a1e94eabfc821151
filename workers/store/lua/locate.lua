#!lua flags=no-writes
-- A model's incarnation and spec, and the slot of one of its streams. For each shard, one of its files, and whether it
-- has another.
local incarnation = redis.call('HGET', MODELS, ARGV[1])
if not incarnation then return false end
local shards = {}
for index, shard in ipairs(shards_of(incarnation)) do
  local prefix = key(shard, 'file:')
  shards[index] = {redis.call('GET', prefix .. ARGV[3]), redis.call('EXISTS', prefix .. ARGV[4])}
end
return {
  incarnation,
  redis.call('HGET', key(incarnation, 'meta'), 'spec'),
  redis.call('ZSCORE', key(incarnation, 'streams'), ARGV[2]),
  shards,
}
