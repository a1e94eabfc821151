-- Put before every script. The names mirror keys.py.
local MODELS, PENDING, TRASH, EXPIRING = 'bptt:models', 'bptt:pending', 'bptt:trash', 'bptt:expiring'
-- LEASES: incarnation -> "trainer token". TRAINERS: trainer -> when it counts as dead. LOADS: trainer -> its load.
local LEASES, TRAINERS, LOADS, RETIRED = 'bptt:leases', 'bptt:trainers', 'bptt:loads', 'bptt:retired'
local APPENDED, COMMITTED = 'bptt:appended', 'bptt:committed'

local stored_format = redis.call('GET', 'bptt:format')
if stored_format and tonumber(stored_format) > FORMAT then
  return redis.error_reply('FORMAT ' .. stored_format)
end

local function key(incarnation, part)
  return 'bptt:{' .. incarnation .. '}:' .. part
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The trainer that holds a model's lease, and whether it is alive.
local function holder(incarnation)
  local lease = redis.call('HGET', LEASES, incarnation)
  if not lease then return '', false end
  local trainer = string.match(lease, '^%S+')
  return trainer, (tonumber(redis.call('ZSCORE', TRAINERS, trainer)) or 0) > now_ms()
end

local function wake_trainer(incarnation)
  local trainer, alive = holder(incarnation)
  redis.call('PUBLISH', APPENDED, incarnation .. ' ' .. (alive and trainer or ''))
end

-- Bytes in use, and the limit: half of the machine's memory where Redis sets none.
local function memory()
  local info = redis.call('INFO', 'memory')
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  local limit = field('maxmemory')
  return field('used_memory'), limit > 0 and limit or math.floor(field('total_system_memory') / 2)
end

-- Run the `Commands` that fill ARGV from `at` on.
local function run_commands(at)
  local last = #ARGV
  while at <= last do
    local stop = at + ARGV[at]
    redis.call(unpack(ARGV, at + 1, stop))
    at = stop + 1
  end
end
