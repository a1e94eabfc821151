#!lua flags=no-writes
-- The name of every model.
return redis.call('HKEYS', MODELS)
