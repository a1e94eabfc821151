#!lua flags=no-writes
-- For each entry: 0 if consumed, 1 if untouched, 2 if set aside, or else its streams' positions.
local incarnation = ARGV[1]
if redis.call('EXISTS', key(incarnation, 'meta')) == 0 then return false end
local states = {}
for at = 2, #ARGV do
  local entry = ARGV[at]
  if redis.call('HEXISTS', key(incarnation, 'bodies'), entry) == 0 then
    states[at - 1] = 0
  elseif redis.call('HEXISTS', key(incarnation, 'set_aside'), entry) == 1 then
    states[at - 1] = 2
  else
    states[at - 1] = redis.call('HGET', key(incarnation, 'progress'), entry) or 1
  end
end
return states
