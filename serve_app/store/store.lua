-- Format 2 of the Redis store. ARGV has an operation's name, an owner and the operation's arguments.
--
-- easel:OWNER:response:ID, :item:ALIAS and :blob:DIGEST hold the data, and Redis expires them itself.
-- The ledger keeps the cap. For each owner it has a queue of ids by age, each record's description, and each blob's
-- uses and size. `owners` has their sizes.
--
-- Redis lets a script's first write decide what happens at maxmemory. If that write can take memory it is refused,
-- and otherwise every later one is allowed.
local OWNERS = 'easel:ledger:owners'
local OLD_QUEUE, OLD_SIZES, OLD_TOTAL = 'easel:ledger:queue', 'easel:ledger:sizes', 'easel:ledger:total'
local NEVER_SET = 'easel:ledger:never-set'
local ROWS_TO_MIGRATE_AT_ONCE = 500

local function stop_if_full() redis.call('SET', NEVER_SET, '', 'XX') end
local function go_on_if_full() redis.call('DEL', NEVER_SET) end

local function key(owner, kind, name) return 'easel:' .. owner .. ':' .. kind .. ':' .. name end
local function ledger(owner, name) return key(owner, 'ledger', name) end

local function description(owner, id)
  local encoded = redis.call('HGET', ledger(owner, 'records'), id)
  return encoded and cjson.decode(encoded) or {size = 0, aliases = {}, digests = {}}
end

local function charge(owner, bytes)
  if tonumber(redis.call('ZINCRBY', OWNERS, bytes, owner)) <= 0 then redis.call('ZREM', OWNERS, owner) end
end

local function oldest(owner) return redis.call('ZRANGE', ledger(owner, 'queue'), 0, 0)[1] end

local function forget(owner, id)
  local record = description(owner, id)
  for _, digest in ipairs(record.digests) do
    if redis.call('HINCRBY', ledger(owner, 'uses'), digest, -1) <= 0 then
      record.size = record.size + (redis.call('HGET', ledger(owner, 'sizes'), digest) or 0)
      redis.call('HDEL', ledger(owner, 'uses'), digest)
      redis.call('HDEL', ledger(owner, 'sizes'), digest)
      redis.call('DEL', key(owner, 'blob', digest))
    end
  end
  for _, alias in ipairs(record.aliases) do redis.call('DEL', key(owner, 'item', alias)) end
  redis.call('HDEL', ledger(owner, 'records'), id)
  redis.call('ZREM', ledger(owner, 'queue'), id)
  charge(owner, -record.size)
  return redis.call('DEL', key(owner, 'response', id))
end

-- Under most maxmemory policies Redis may evict any of the ledger's keys.
local function is_ledger_whole(owner)
  local records, blobs = redis.call('HLEN', ledger(owner, 'records')), redis.call('HLEN', ledger(owner, 'uses'))
  if records ~= redis.call('ZCARD', ledger(owner, 'queue')) then return false end
  if blobs ~= redis.call('HLEN', ledger(owner, 'sizes')) then return false end
  local is_charged = redis.call('ZSCORE', OWNERS, owner) ~= false
  if records == 0 then return blobs == 0 and not is_charged end
  local newest = redis.call('ZRANGE', ledger(owner, 'queue'), -1, -1)[1]
  return is_charged and (blobs > 0 or #description(owner, newest).digests == 0)
end

local function recount_blob(owner, digest)
  if redis.call('HINCRBY', ledger(owner, 'uses'), digest, 1) == 1 then
    local size = redis.call('STRLEN', key(owner, 'blob', digest))
    redis.call('HSET', ledger(owner, 'sizes'), digest, size)
    charge(owner, size)
  end
end

-- From the descriptions. A record that has lost its own cannot be read, and so is deleted with its blobs.
local function mend_ledger(owner)
  if is_ledger_whole(owner) then return end
  local listed = {redis.call('HKEYS', ledger(owner, 'uses')), redis.call('HKEYS', ledger(owner, 'sizes'))}
  redis.call('DEL', ledger(owner, 'uses'), ledger(owner, 'sizes'))
  redis.call('ZREM', OWNERS, owner)
  for _, id in ipairs(redis.call('ZRANGE', ledger(owner, 'queue'), 0, -1)) do
    if redis.call('HEXISTS', ledger(owner, 'records'), id) == 0 then forget(owner, id) end
  end
  for _, id in ipairs(redis.call('HKEYS', ledger(owner, 'records'))) do
    local record = description(owner, id)
    -- What has less time left is older. Any such score comes before a time of day in microseconds.
    redis.call('ZADD', ledger(owner, 'queue'), 'NX', redis.call('PTTL', key(owner, 'response', id)), id)
    charge(owner, record.size)
    for _, digest in ipairs(record.digests) do recount_blob(owner, digest) end
  end
  for _, digests in ipairs(listed) do
    for _, digest in ipairs(digests) do
      if redis.call('HEXISTS', ledger(owner, 'uses'), digest) == 0 then redis.call('DEL', key(owner, 'blob', digest)) end
    end
  end
end

local function sizes()
  local found, listed = {}, redis.call('ZRANGE', OWNERS, 0, -1, 'WITHSCORES')
  for at = 1, #listed, 2 do found[listed[at]] = tonumber(listed[at + 1]) end
  return found
end

local function total()
  local sum = 0
  for _, size in pairs(sizes()) do sum = sum + size end
  return sum
end

local function forget_expired()
  for owner in pairs(sizes()) do
    mend_ledger(owner)
    while oldest(owner) and redis.call('EXISTS', key(owner, 'response', oldest(owner))) == 0 do
      forget(owner, oldest(owner))
    end
  end
end

local function evict_down_to(cap)
  while total() > tonumber(cap) do
    local largest = redis.call('ZRANGE', OWNERS, -1, -1)[1]
    if oldest(largest) then forget(largest, oldest(largest)) else redis.call('ZREM', OWNERS, largest) end
  end
end

local function add_blob(owner, digest, blob, lifetime_ms)
  local name = key(owner, 'blob', digest)
  if redis.call('HINCRBY', ledger(owner, 'uses'), digest, 1) == 1 then
    redis.call('HSET', ledger(owner, 'sizes'), digest, #blob)
    charge(owner, #blob)
  end
  -- It must last as long as every record that has it, even if the lifetime has been lowered since.
  if not redis.call('SET', name, blob, 'PX', lifetime_ms, 'NX') and redis.call('PTTL', name) < tonumber(lifetime_ms) then
    redis.call('PEXPIRE', name, lifetime_ms)
  end
end

local operations = {}

-- The blobs follow the named arguments, in the order of the description's digests. Returns 0 if it is too large.
function operations.put(owner, id, value, encoded, lifetime_ms, cap)
  local record, clock = cjson.decode(encoded), redis.call('TIME')
  stop_if_full()
  mend_ledger(owner)
  forget_expired()
  local needed = record.whole_size
  for other, size in pairs(sizes()) do
    if other ~= owner then needed = needed + math.min(size, record.whole_size) end
  end
  if needed > tonumber(cap) then return 0 end
  forget(owner, id)
  redis.call('SET', key(owner, 'response', id), value, 'PX', lifetime_ms)
  for _, alias in ipairs(record.aliases) do redis.call('SET', key(owner, 'item', alias), id, 'PX', lifetime_ms) end
  for at, digest in ipairs(record.digests) do add_blob(owner, digest, ARGV[7 + at], lifetime_ms) end
  redis.call('HSET', ledger(owner, 'records'), id, encoded)
  redis.call('ZADD', ledger(owner, 'queue'), clock[1] .. string.format('%06d', clock[2]), id)
  charge(owner, record.size)
  evict_down_to(cap)
  return 1
end

function operations.make_room(cap)
  go_on_if_full()
  forget_expired()
  evict_down_to(cap)
end

-- Returns the id, the value, and each digest with its blob. Redis's own maxmemory policy may have taken any of them.
function operations.get(owner, id)
  local found = {id, redis.call('GET', key(owner, 'response', id))}
  for _, digest in ipairs(description(owner, id).digests) do
    found[#found + 1] = digest
    found[#found + 1] = redis.call('GET', key(owner, 'blob', digest))
  end
  return found
end

function operations.find(owner, alias)
  return operations.get(owner, redis.call('GET', key(owner, 'item', alias)) or '')
end

function operations.delete(owner, id)
  go_on_if_full()
  mend_ledger(owner)
  return forget(owner, id)
end

-- The former owners follow the owner. They take little room, and reads and deletes depend on them.
function operations.link(owner)
  go_on_if_full()
  for at = 3, #ARGV do redis.call('SADD', ledger(owner, 'links'), ARGV[at]) end
  return redis.call('SMEMBERS', ledger(owner, 'links'))
end

-- Format 1 had the same keys for data, and one ledger for all owners. Returns how many of its rows were moved.
function operations.migrate()
  go_on_if_full()
  local rows = redis.call('ZPOPMIN', OLD_QUEUE, ROWS_TO_MIGRATE_AT_ONCE)
  for at = 1, #rows, 2 do
    local owner, kind, name = string.match(rows[at], '^([^:]*):([^:]*):(.*)$')
    local id = kind == 'item' and redis.call('GET', key(owner, kind, name)) or name
    if redis.call('EXISTS', key(owner, 'response', id)) == 1 then
      local record, size = description(owner, id), tonumber(redis.call('HGET', OLD_SIZES, rows[at]) or 0)
      record.size = record.size + size
      if kind == 'item' then table.insert(record.aliases, name) end
      redis.call('HSET', ledger(owner, 'records'), id, cjson.encode(record))
      redis.call('ZADD', ledger(owner, 'queue'), rows[at + 1], id)
      charge(owner, size)
    else
      redis.call('DEL', key(owner, kind, name))
    end
  end
  if #rows == 0 then redis.call('DEL', OLD_SIZES, OLD_TOTAL) end
  return #rows / 2
end

return operations[ARGV[1]](unpack(ARGV, 2, 7))
