#!lua flags=no-writes
-- A model's incarnation and spec, and the slot of one of its streams.
local incarnation = redis.call('HGET', MODELS, ARGV[1])
if not incarnation then return false end
return {
  incarnation,
  redis.call('HGET', key(incarnation, 'meta'), 'spec'),
  redis.call('ZSCORE', key(incarnation, 'streams'), ARGV[2]),
}
