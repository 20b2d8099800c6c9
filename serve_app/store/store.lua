-- Format 2 of the Redis store. ARGV has an operation's name, an owner and the operation's arguments.
--
-- easel:OWNER:response:ID, :item:ALIAS and :blob:DIGEST hold the data, and Redis expires them itself.
-- The ledger keeps the cap. For each owner it has a queue of ids by age, each record's description, and each blob's
-- uses and size. `owners` has their sizes.
local OWNERS = 'easel:ledger:owners'
local OLD_QUEUE, OLD_SIZES, OLD_TOTAL = 'easel:ledger:queue', 'easel:ledger:sizes', 'easel:ledger:total'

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
    while oldest(owner) and redis.call('EXISTS', key(owner, 'response', oldest(owner))) == 0 do
      forget(owner, oldest(owner))
    end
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
  while total() > tonumber(cap) do
    local largest = redis.call('ZRANGE', OWNERS, -1, -1)[1]
    if oldest(largest) then forget(largest, oldest(largest)) else redis.call('ZREM', OWNERS, largest) end
  end
  return 1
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

operations.delete = forget

-- Format 1 had the same keys for data, and one ledger for all owners. Returns how many of its rows were moved.
function operations.migrate()
  local rows = redis.call('ZPOPMIN', OLD_QUEUE, 500)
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
