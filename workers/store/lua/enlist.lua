#!lua flags=allow-oom
-- Give remote write's models their places, as long as there are any. Returns 1 for each name that has one.
local enlisted, most, reservation_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local now, swept, verdicts = now_ms(), false, {}

local function has_room()
  if not swept and redis.call('ZCARD', enlisted) >= most then
    swept = true
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', enlisted, 0, now)) do
      if redis.call('HEXISTS', MODELS, name) == 0 then redis.call('ZREM', enlisted, name) end
    end
  end
  return redis.call('ZCARD', enlisted) < most
end

for at = 4, #ARGV do
  local name = ARGV[at]
  local exists = redis.call('HEXISTS', MODELS, name) == 1
  local has_place = redis.call('ZSCORE', enlisted, name) or has_room()
  if has_place then redis.call('ZADD', enlisted, exists and 0 or now + reservation_ms, name) end
  verdicts[at - 3] = has_place and 1 or 0
end
return verdicts
