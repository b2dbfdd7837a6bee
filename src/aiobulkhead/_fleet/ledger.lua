-- What the ledgers of slots and of quotas have in common. Times are milliseconds on Redis's clock.
--
-- A ledger is a hash with a JSON record for each holder, and a summary in `fleet`. A holder has a
-- `target` (its fair part), a `share` (what it may use) and `held` (what nobody else may have).
-- `held` falls only on the holder's own word or when its lease ends, and a share rises only out of
-- what nobody holds. So the total stands whatever happens to a reply.

local terms, asks = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local RECENT = 20 * terms.renew_interval -- since its last call, while a holder is expected to call again
local KEY_LIFE = 60000 -- no lease is longer
local SMALL_FLEET = 32 -- holders; up to here every renewal can afford a new plan
local PLAN_GAP = 0.2 -- for each holder, so that planning takes the same part of any fleet's time

local function sort_by(holders, rank)
  table.sort(holders, function(a, b)
    local x, y = rank(a), rank(b)
    return x < y or (x == y and a.id < b.id)
  end)
end

local function hold(fleet, me, amount)
  fleet.held, me.held = fleet.held + amount - me.held, amount
end

-- The summary and one holder's record; either may be missing.
local function read(key, id)
  local stored = redis.call('HMGET', key, 'fleet', id)
  return stored[1] and cjson.decode(stored[1]), stored[2] and cjson.decode(stored[2])
end

local function write(key, fleet, me, leaving)
  if leaving and me.held == 0 then
    fleet.holders = fleet.holders - 1
    redis.call('HDEL', key, me.id)
    redis.call('HSET', key, 'fleet', cjson.encode(fleet))
  else
    redis.call('HSET', key, 'fleet', cjson.encode(fleet), me.id, cjson.encode(me))
  end
end

-- Drops the leases that have ended, and has `set_targets(holders, dropped)` divide the whole anew.
-- The only step that is not O(1).
local function plan(key, fleet, me, set_targets)
  if fleet.holders > SMALL_FLEET and math.abs(now - fleet.planned) < fleet.holders * PLAN_GAP then
    return
  end
  local all, dropped, old_targets = { me }, {}, {}
  local fields = fleet.holders > 1 and redis.call('HGETALL', key) or {}
  for i = 1, #fields, 2 do
    if fields[i] ~= 'fleet' and fields[i] ~= me.id then
      local holder = cjson.decode(fields[i + 1])
      if holder.expires > now then
        all[#all + 1] = holder
      else
        dropped[#dropped + 1] = holder
        redis.call('HDEL', key, holder.id)
      end
    end
  end
  fleet.planned, fleet.holders, fleet.held = now, #all, 0
  for _, holder in ipairs(all) do
    fleet.held, old_targets[holder], holder.target = fleet.held + holder.held, holder.target, 0
  end
  set_targets(all, dropped)
  for _, holder in ipairs(all) do
    if holder ~= me and holder.target ~= old_targets[holder] then
      redis.call('HSET', key, holder.id, cjson.encode(holder))
    end
  end
end
