-- Renews a batch of leases, and tells each its share. It runs after ledger.lua, slots.lua and
-- quota.lua. KEYS[1] says that the fleet is alive, and KEYS[i + 1] is the ledger for asks[i].

local SILENCE = 4 * terms.renew_interval -- twice what a holder needs to get through once Redis is back

local function may_be_in_use()
  for _, ask in ipairs(asks) do
    if ask.share + (ask.in_flight or 0) > 0 then return true end
  end
  return terms.strict
end

-- An empty server, an old snapshot and a server that was away all look alike: nobody has been heard
-- lately. Processes may be using shares that are not on record, so nothing moves until they report.
local stored = redis.call('GET', KEYS[1])
local alive = stored and cjson.decode(stored) or { since = now, wait = SILENCE }
if alive.wait > 0 and may_be_in_use() then alive.wait = math.max(alive.wait, terms.lease) end
if now >= alive.since + alive.wait then alive.wait = 0 end
redis.call('SET', KEYS[1], cjson.encode(alive), 'PX', SILENCE)

local recovering, grants = alive.wait > 0, {}
for i, ask in ipairs(asks) do
  if ask.total then
    grants[i] = renew_slots(KEYS[i + 1], ask, recovering)
  else
    grants[i] = renew_quota(KEYS[i + 1], ask, recovering and now < alive.since + terms.quota_lease)
  end
end
return cjson.encode(grants)
