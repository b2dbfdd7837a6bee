-- Renews one holder's lease and tells it its share. Times are milliseconds on the server's clock.
--
-- A holder has a `target` (its fair part), a `share` (what it may use) and `held` (what nobody else
-- may have). `held` falls only on the holder's own word or when its lease ends, and a share rises
-- only out of slots that nobody holds. So the cap stands whatever happens to a reply.

local alive_key, shares_key = KEYS[1], KEYS[2]
local id, ask = ARGV[1], cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local SILENCE = 4 * ask.beat -- twice what a holder needs to get through once Redis is back
local TURN = 2 * ask.beat -- with an odd slot; shorter leaves it idle in more hand-overs
local RECENT = 20 * ask.beat -- since its last call, while a holder is expected to call again
local KEY_LIFE = 60000 -- no lease is longer
local SMALL_FLEET = 32 -- holders; up to here every renewal can afford a new plan
local PLAN_GAP = 0.2 -- for each holder, so that planning takes the same part of any fleet's time

-- An empty server, an old snapshot and a server that was away all look alike: nobody has been heard
-- lately. Processes may be using shares that are not on record, so nothing moves until they report.
local function is_recovering()
  local stored = redis.call('GET', alive_key)
  local alive = stored and cjson.decode(stored) or { since = now, wait = SILENCE }
  if alive.wait > 0 and (ask.strict or ask.share + ask.in_flight > 0) then
    alive.wait = math.max(alive.wait, ask.lease)
  end
  if now >= alive.since + alive.wait then alive.wait = 0 end
  redis.call('SET', alive_key, cjson.encode(alive), 'PX', SILENCE)
  return alive.wait > 0
end

local function sort_by(holders, rank)
  table.sort(holders, function(a, b)
    local x, y = rank(a), rank(b)
    return x < y or (x == y and a.id < b.id)
  end)
end

-- Max-min fairness: each gets what it wants up to a common level, and the odd slots go to those who
-- have waited longest. Returns the slots that nobody wants.
local function share_among_busy(fleet, busy, slots)
  sort_by(busy, function(holder) return holder.want end)
  local short = {}
  for i, holder in ipairs(busy) do
    if #short == 0 and holder.want <= slots / (#busy - i + 1) then
      holder.target, slots = holder.want, slots - holder.want
    else
      short[#short + 1] = holder
    end
  end
  fleet.level, fleet.next_up = fleet.cap, 0
  if #short == 0 then return slots end
  local odd = slots % #short
  fleet.level = (slots - odd) / #short
  sort_by(short, function(holder) return holder.queued end)
  for i, holder in ipairs(short) do
    holder.target = fleet.level + (i <= odd and 1 or 0)
    if fleet.level == 0 and i <= 2 * odd then fleet.next_up = holder.queued end
  end
  return 0
end

-- Drops the leases that have ended and sets every target. The only step that is not O(1).
local function plan(fleet, me)
  local all, busy, recent, old_targets = { me }, {}, {}, {}
  local fields = redis.call('HGETALL', shares_key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'fleet' and fields[i] ~= id then
      local holder = cjson.decode(fields[i + 1])
      if holder.expires > now then
        all[#all + 1] = holder
      else
        redis.call('HDEL', shares_key, holder.id)
      end
    end
  end
  fleet.planned, fleet.holders, fleet.held, fleet.cap = now, #all, 0, me.total
  for _, holder in ipairs(all) do
    fleet.held, fleet.cap = fleet.held + holder.held, math.min(fleet.cap, holder.total)
    old_targets[holder], holder.target = holder.target, 0
    if holder.want > 0 then
      busy[#busy + 1] = holder
    elseif now - holder.active < RECENT then
      recent[#recent + 1] = holder
    end
  end

  -- Without a slot on standby, one who calls now and then and cannot wait would always be refused.
  local tenth = math.max(1, math.floor(fleet.cap / 10))
  local standby = math.max(0, math.min(#recent, tenth, fleet.cap - #busy))
  sort_by(recent, function(holder) return -holder.active end)
  for i = 1, standby do recent[i].target = 1 end

  -- Spare slots are handed out ahead of any burst, less one part that is left for a newcomer.
  local spare = share_among_busy(fleet, busy, fleet.cap - standby)
  local part = math.ceil(spare / (#all + 1))
  if spare > 0 then sort_by(all, function(holder) return -holder.held end) end
  for _, holder in ipairs(all) do
    local extra = math.min(part, spare)
    holder.target, spare = holder.target + extra, spare - extra
    if holder ~= me and holder.target ~= old_targets[holder] then
      redis.call('HSET', shares_key, holder.id, cjson.encode(holder))
    end
  end
end

local function hold(fleet, me, slots)
  fleet.held, me.held = fleet.held + slots - me.held, slots
end

local function take_turns(fleet, me)
  if now - me.active >= RECENT then me.queued = now end
  if me.want > 0 then me.active = now end
  -- There is no hurry to pass an odd slot on while everyone has a slot.
  local turn = fleet.level == 0 and TURN or 10 * TURN
  if me.share <= fleet.level then
    me.turn_began = now
  elseif now - me.turn_began >= turn then
    me.queued, me.turn_began = now, now
  end
end

local recovering = is_recovering()
local stored = redis.call('HMGET', shares_key, 'fleet', id)
local fleet = stored[1] and cjson.decode(stored[1])
  or { holders = 0, held = 0, cap = ask.total, level = 0, next_up = 0, planned = 0 }
local me = stored[2] and cjson.decode(stored[2])
  or { id = id, serial = 0, held = 0, target = 0, active = 0, turn_began = now }

-- A request that was delayed or sent twice is no longer the holder's word, and changes nothing.
if ask.serial > me.serial then
  if not stored[2] then fleet.holders = fleet.holders + 1 end
  me.serial, me.share, me.want, me.total = ask.serial, ask.share, ask.want, ask.total
  me.expires, fleet.cap = now + ask.lease, math.min(fleet.cap, ask.total)
  hold(fleet, me, math.max(ask.share, ask.in_flight))
  take_turns(fleet, me)
  if not (recovering or ask.leaving) then
    if fleet.holders <= SMALL_FLEET or math.abs(now - fleet.planned) >= fleet.holders * PLAN_GAP then
      plan(fleet, me)
    end
    me.share = math.min(me.target, me.held + math.max(0, fleet.cap - fleet.held))
    hold(fleet, me, math.max(me.held, me.share))
  end
  if ask.leaving and me.held == 0 then
    fleet.holders = fleet.holders - 1
    redis.call('HDEL', shares_key, id)
    redis.call('HSET', shares_key, 'fleet', cjson.encode(fleet))
  else
    redis.call('HSET', shares_key, 'fleet', cjson.encode(fleet), id, cjson.encode(me))
  end
  redis.call('PEXPIRE', shares_key, fleet.holders > 0 and KEY_LIFE or 0)
end

-- A slot is idle while it changes hands, so those at both ends of a hand-over ask again soon.
local owed = me.share < math.min(me.target, math.max(1, me.want))
local owing = me.held > me.target and fleet.held >= fleet.cap
local next_up = me.share == 0 and me.want > 0 and me.queued <= fleet.next_up
local moving = not recovering and (owed or owing or next_up)
return { me.share, fleet.cap, moving and 1 or 0, recovering and 1 or 0 }
