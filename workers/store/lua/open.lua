#!lua flags=allow-oom
-- What a gateway needs to begin a draft. One that keeps losing races takes the model's turn, and others wait for it.
local name, writer, turn_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local incarnation = redis.call('HGET', MODELS, name)
if not incarnation then return {} end
local meta = key(incarnation, 'meta')
if turn_ms > 0 then
  local turn = redis.call('HMGET', meta, 'turn', 'turn_ends')
  if turn[1] and turn[1] ~= writer and tonumber(turn[2]) > now_ms() then return false end
  redis.call('HSET', meta, 'turn', writer, 'turn_ends', now_ms() + turn_ms)
end
return {
  incarnation,
  redis.call('ZCARD', key(incarnation, 'streams')),
  unpack(redis.call('HMGET', meta,
    'version', 'roster', 'spec', 'first_spec', 'next_slot', 'next_entry', 'replay_charged')),
}
