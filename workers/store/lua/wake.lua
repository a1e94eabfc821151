#!lua flags=allow-oom
-- Have a trainer look at a model whose files await a migration, though it may have no backlog.
local incarnation = ARGV[1]
if redis.call('EXISTS', key(incarnation, 'meta')) == 1 then
  redis.call('SADD', PENDING, incarnation)
  wake_trainer(incarnation)
end
