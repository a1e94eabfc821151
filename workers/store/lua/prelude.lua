-- Put before every script. The names mirror keys.py.
local MODELS, PENDING, TRASH, EXPIRING = 'bptt:models', 'bptt:pending', 'bptt:trash', 'bptt:expiring'
-- LEASES: shard -> "trainer token". TRAINERS: trainer -> when it counts as dead. LOADS: trainer -> its load.
local LEASES, TRAINERS, LOADS, RETIRED = 'bptt:leases', 'bptt:trainers', 'bptt:loads', 'bptt:retired'
-- RESERVED: the bytes that all queued entries will add once they are processed.
local RESERVED = 'bptt:reserved'
local APPENDED, COMMITTED = 'bptt:appended', 'bptt:committed'

local stored_format = redis.call('GET', 'bptt:format')
if stored_format and tonumber(stored_format) > FORMAT then
  return redis.error_reply('FORMAT ' .. stored_format)
end

local function key(owner, part)
  return 'bptt:{' .. owner .. '}:' .. part
end

-- The first shard's id is its model's incarnation, and the others' add a dot and their number.
local function incarnation_of(shard)
  return string.match(shard, '^[^.]+')
end

local function shards_of(incarnation)
  local shards = {incarnation}
  for number = 1, (redis.call('HGET', key(incarnation, 'meta'), 'shards') or 1) - 1 do
    shards[number + 1] = incarnation .. '.' .. number
  end
  return shards
end

-- For commands that take only integers. Redis 7.2.0 to 7.2.4 would spell 100000000 as 1e+8.
local function integer(number)
  return string.format('%d', number)
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The trainer that holds a shard's lease, and whether it is alive.
local function holder(shard)
  local lease = redis.call('HGET', LEASES, shard)
  if not lease then return '', false end
  local trainer = string.match(lease, '^%S+')
  return trainer, (tonumber(redis.call('ZSCORE', TRAINERS, trainer)) or 0) > now_ms()
end

-- Changes when a replica is promoted or the server restarts, either of which may have lost the newest writes.
local function history()
  return string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
end

-- A lease ends with the history in which it was claimed: its trainer may remember entries and commits that are gone.
local function holds(shard, lease)
  return redis.call('HGET', LEASES, shard) == lease
    and redis.call('HGET', key(shard, 'meta'), 'claimed_in') == history()
end

-- Listeners poll too. So a refusal, as after a change of ACL, must not fail a script whose writes are made.
local function announce(channel, message)
  redis.pcall('PUBLISH', channel, message)
end

local function wake_trainer(shard)
  local trainer, alive = holder(shard)
  announce(APPENDED, shard .. ' ' .. (alive and trainer or ''))
end

-- Bytes in use, and the limit: half of the machine's memory where Redis sets none.
local function memory()
  local info = redis.call('INFO', 'memory')
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  local limit = field('maxmemory')
  return field('used_memory'), limit > 0 and limit or math.floor(field('total_system_memory') / 2)
end

-- Hold more room for a model, or less. The amount is a string, since a number could be spelled with an exponent.
local function reserve(incarnation, bytes)
  redis.call('HINCRBY', key(incarnation, 'meta'), 'reserved', bytes)
  if redis.call('INCRBY', RESERVED, bytes) <= 0 then redis.call('DEL', RESERVED) end
end

-- Apply the `Changes` that `Commands.change_files` has put in ARGV at `at`.
local function change_files(at)
  local shard, deletes, names, offsets, sizes, large_bytes = unpack(cmsgpack.unpack(ARGV[at]))
  local prefix, index = key(shard, 'file:'), key(shard, 'files')
  for _, name in ipairs(deletes) do
    if redis.call('DEL', prefix .. name) == 1 then redis.call('SREM', index, name) end
  end
  local small, small_at, large_at = ARGV[at + 1], 1, at + 2
  for write, name in ipairs(names) do
    local size, data = sizes[write], nil
    if size >= large_bytes then
      data, large_at = ARGV[large_at], large_at + 1
    else
      data, small_at = string.sub(small, small_at, small_at + size - 1), small_at + size
    end
    -- Only a write that reaches a file's end can have made the file.
    local length = redis.call('SETRANGE', prefix .. name, integer(offsets[write]), data)
    if size > 0 and length == offsets[write] + size then redis.call('SADD', index, name) end
  end
end

-- Run the `Commands` that fill ARGV from `at` on.
local function run_commands(at)
  local last = #ARGV
  while at <= last do
    local stop = at + ARGV[at]
    if ARGV[at + 1] == 'FILES' then
      change_files(at + 2)
    elseif ARGV[at + 1] == 'RESERVE' then
      reserve(ARGV[at + 2], ARGV[at + 3])
    else
      redis.call(unpack(ARGV, at + 1, stop))
    end
    at = stop + 1
  end
end
