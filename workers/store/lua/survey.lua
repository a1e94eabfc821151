#!lua flags=no-writes
-- The state of each named model that exists.
local report_file, dropped = ARGV[1], {}
for reason in string.gmatch(ARGV[2], '%S+') do dropped[#dropped + 1] = 'dropped:' .. reason end

local function describe_shard(shard)
  local trainer, alive = holder(shard)
  local oldest = redis.call('XRANGE', key(shard, 'log'), '-', '+', 'COUNT', 1)[1]
  return {
    redis.call('GET', key(shard, 'file:' .. report_file)) or '',
    alive and trainer,
    oldest and string.match(oldest[1], '%d+') or false,
  }
end

local function describe(name, incarnation)
  local shards = {}
  for index, shard in ipairs(shards_of(incarnation)) do shards[index] = describe_shard(shard) end
  return {
    name,
    shards,
    redis.call('ZCARD', key(incarnation, 'streams')),
    redis.call('HRANDFIELD', key(incarnation, 'set_aside'), 100, 'WITHVALUES'),
    redis.call('HMGET', key(incarnation, 'meta'), unpack(dropped)),
    unpack(redis.call('HMGET', key(incarnation, 'meta'),
      'spec', 'commit_seconds', 'accepted', 'processed', 'dropped', 'events_set_aside', 'backlog_bytes', 'commits',
      'next_entry', 'late', 'dropped_at')),
  }
end

local models = {}
for at = 3, #ARGV do
  local incarnation = redis.call('HGET', MODELS, ARGV[at])
  if incarnation then models[#models + 1] = describe(ARGV[at], incarnation) end
end
return models
