#!lua flags=no-writes
-- The state of one model; or, if none is named, of every model, the trainers and the memory.
local report_file, only = ARGV[1], ARGV[2]

local function describe(name, incarnation)
  local trainer, alive = holder(incarnation)
  local set_aside = key(incarnation, 'set_aside')
  return {
    name,
    redis.call('GET', key(incarnation, 'file:' .. report_file)) or '',
    alive and trainer,
    redis.call('ZCARD', key(incarnation, 'streams')),
    redis.call('HRANDFIELD', set_aside, 100, 'WITHVALUES'),
    unpack(redis.call('HMGET', key(incarnation, 'meta'),
      'spec', 'commit_seconds', 'accepted', 'processed', 'dropped', 'events_set_aside', 'backlog_bytes', 'commits')),
  }
end

if only then
  local incarnation = redis.call('HGET', MODELS, only)
  return incarnation and describe(only, incarnation)
end
local listed, models = redis.call('HGETALL', MODELS), {}
for at = 1, #listed, 2 do models[#models + 1] = describe(listed[at], listed[at + 1]) end
return {models, redis.call('ZCOUNT', TRAINERS, now_ms(), '+inf'), memory()}
