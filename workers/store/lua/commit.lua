#!lua flags=allow-oom
-- Store a trainer's results together with its position in the log. Deleting a model removes its leases, so one
-- comparison refuses both a stale trainer and a dead incarnation. A full Redis must allow this, or it never drains.
local shard, lease = ARGV[1], ARGV[2]
-- No lease is given within a transaction that has checked it. A refusal here would not stop its other writes.
if lease ~= '' and not holds(shard, lease) then return redis.error_reply('LEASE ' .. shard) end
-- This may be a migrated model, which an earlier release must not open.
if tonumber(stored_format) ~= FORMAT then redis.call('SET', 'bptt:format', FORMAT) end
run_commands(3)
if redis.call('XLEN', key(shard, 'log')) == 0 then redis.call('SREM', PENDING, shard) end
announce(COMMITTED, incarnation_of(shard))
