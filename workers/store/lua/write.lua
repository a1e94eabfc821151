#!lua flags=allow-oom
-- Store a gateway's draft of changes to one model, unless the model has changed since the draft was begun.
local name, incarnation = ARGV[1], ARGV[2]
local plan = cjson.decode(ARGV[3])
local meta, receipts, receipt_times = key(incarnation, 'meta'), key(incarnation, 'receipts'), key(incarnation, 'receipt_times')

if (redis.call('HGET', MODELS, name) or '') ~= (plan.is_new and '' or incarnation) then return {'stale'} end
local state = redis.call('HMGET', meta, 'version', 'backlog_bytes', 'turn', 'turn_ends')
if (state[1] or '') ~= plan.version then return {'stale'} end
for _, unseen in ipairs(plan.unseen_keys) do
  if redis.call('HEXISTS', receipts, unseen) == 1 then return {'stale'} end
end

if state[3] == plan.writer then
  redis.call('HDEL', meta, 'turn', 'turn_ends')
elseif state[3] and #ARGV > 3 and tonumber(state[4]) > now_ms() then
  return {'stale'}
end
if #ARGV == 3 then return {'ok'} end

local backlog = tonumber(state[2]) or 0
if plan.event_bytes > 0 and backlog + plan.event_bytes > plan.max_backlog_bytes then return {'backlog', backlog} end
if plan.needs_room then
  local used, limit = memory()
  used = math.max(0, used - plan.written_bytes) -- This script's arguments count as in use.
  local reserved, room = tonumber(redis.call('GET', RESERVED)) or 0, limit * plan.ingest_memory_share
  -- A large write leaves some room behind, so that small ones are still taken after it.
  local needed = plan.needed_bytes + math.min(plan.needed_bytes, room * plan.spared_share)
  if limit > 0 and used + reserved + needed > room then
    -- A server that is already too full refuses all alike, so that senders keep their events until it has more memory.
    return {used <= room and needed > room and 'never' or 'memory', used, reserved, limit}
  end
end
if plan.is_new then
  if redis.call('HLEN', MODELS) >= plan.max_models then return {'models'} end
  redis.call('SET', 'bptt:format', FORMAT)
  redis.call('HSET', MODELS, name, incarnation)
end

run_commands(4)

if #plan.new_keys > 0 then
  local now = now_ms()
  for _, new in ipairs(plan.new_keys) do redis.call('ZADD', receipt_times, now, new) end
  local expired = redis.call('ZCOUNT', receipt_times, 0, now - plan.idempotency_ms)
  local surplus = redis.call('ZCARD', receipt_times) - plan.max_idempotency_keys
  local forget = math.min(math.max(expired, surplus), 4000)
  if forget > 0 then
    redis.call('HDEL', receipts, unpack(redis.call('ZRANGE', receipt_times, 0, forget - 1)))
    redis.call('ZREMRANGEBYRANK', receipt_times, 0, forget - 1)
  end
  redis.call('PEXPIRE', receipts, integer(plan.idempotency_ms))
  redis.call('PEXPIRE', receipt_times, integer(plan.idempotency_ms))
end
for _, shard in ipairs(plan.logged_shards) do
  redis.call('SADD', PENDING, shard)
  wake_trainer(shard)
end
return {'ok'}
