#!lua flags=no-writes
-- The state of each named model that exists.
local report_file = ARGV[1]

local function describe(name, incarnation)
  local trainer, alive = holder(incarnation)
  local set_aside = key(incarnation, 'set_aside')
  local oldest = redis.call('XRANGE', key(incarnation, 'log'), '-', '+', 'COUNT', 1)[1]
  return {
    name,
    redis.call('GET', key(incarnation, 'file:' .. report_file)) or '',
    alive and trainer,
    redis.call('ZCARD', key(incarnation, 'streams')),
    redis.call('HRANDFIELD', set_aside, 100, 'WITHVALUES'),
    oldest and string.match(oldest[1], '%d+') or false,
    unpack(redis.call('HMGET', key(incarnation, 'meta'),
      'spec', 'commit_seconds', 'accepted', 'processed', 'dropped', 'events_set_aside', 'backlog_bytes', 'commits',
      'next_entry')),
  }
end

local models = {}
for at = 2, #ARGV do
  local incarnation = redis.call('HGET', MODELS, ARGV[at])
  if incarnation then models[#models + 1] = describe(ARGV[at], incarnation) end
end
return models
