#!lua flags=no-writes
-- A model's incarnation and spec, the slot of one of its streams, one of its files, and whether it has another.
local incarnation = redis.call('HGET', MODELS, ARGV[1])
if not incarnation then return false end
return {
  incarnation,
  redis.call('HGET', key(incarnation, 'meta'), 'spec'),
  redis.call('ZSCORE', key(incarnation, 'streams'), ARGV[2]),
  redis.call('GET', key(incarnation, 'file:') .. ARGV[3]),
  redis.call('EXISTS', key(incarnation, 'file:') .. ARGV[4]),
}
