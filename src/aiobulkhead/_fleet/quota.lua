-- The ledger of a quota. A share is a part of the token bucket: that part of its refill, and of its
-- room. The holders' buckets and the pool in `fleet.tokens` never hold more than the one bucket would.
--
-- Tokens pass between a holder and the pool with its share. Both sides keep a `balance` of all that
-- the holder has drawn less all that it has returned, so a lost message loses or doubles no token.

local WHOLE = 1000000 -- parts; a holder that wants them all has calls waiting for tokens
local STANDBY = WHOLE / 10 -- the most that those who were lately busy keep from those who are now
local NEAR = 0.8 -- of a target; a share that is nearer moves at the pace of routine renewals
local LONGEST_LIFE = 1e12 -- of a key; PEXPIRE takes no exponent

local function refill(fleet, parts, since)
  return parts / WHOLE * fleet.rate * math.max(0, now - since) / 1000
end

local function room(fleet, parts) return parts / WHOLE * fleet.burst end

local function unheld(fleet) return math.max(0, WHOLE - fleet.held) end

-- Max-min fairness, over floors: raises the targets toward a common level, by `parts` at most.
-- Returns the parts that nobody wants.
local function raise_targets(holders, parts)
  local function rise(holder, level)
    return math.max(0, math.min(level, holder.want) - holder.target)
  end
  local low, high, level = 0, WHOLE, WHOLE
  while low < high do
    local needed = 0
    for _, holder in ipairs(holders) do needed = needed + rise(holder, level) end
    if needed <= parts then low = level else high = level - 1 end
    level = math.ceil((low + high) / 2)
  end
  for _, holder in ipairs(holders) do
    parts, holder.target = parts - rise(holder, low), holder.target + rise(holder, low)
  end
  return parts
end

-- A share is of no use unless its room takes the holder's largest cost, which is its `need`. When
-- not all needs fit, those who have waited longest go first, so large costs take turns.
local function divide_quota(fleet, all)
  local busy, idle, chosen, left, wanted = {}, {}, {}, WHOLE, 0
  for _, holder in ipairs(all) do table.insert(holder.want > 0 and busy or idle, holder) end
  sort_by(busy, function(holder) return holder.queued end)
  fleet.next_up = nil
  for _, holder in ipairs(busy) do
    if holder.need <= left then
      holder.target, left, chosen[#chosen + 1] = holder.need, left - holder.need, holder
      wanted = wanted + math.max(0, holder.want - holder.need)
    else
      fleet.next_up = fleet.next_up or holder.id
    end
  end

  -- Without room on standby, one who calls now and then and cannot wait would always be refused.
  local standby = math.min(left, STANDBY)
  sort_by(idle, function(holder) return -holder.active end)
  for _, holder in ipairs(idle) do
    if holder.need <= left - wanted or (holder.need <= standby and now - holder.active < RECENT) then
      holder.target, left, standby = holder.need, left - holder.need, standby - holder.need
    end
  end

  local extra = math.floor(raise_targets(chosen, left) / #all)
  for _, holder in ipairs(all) do holder.target = holder.target + extra end
end

-- `stock` is the most that the holders can have now, and `debt` what they have overdrawn.
local function take_stock(fleet, all, dropped)
  fleet.rate, fleet.burst, fleet.stock, fleet.debt = math.huge, math.huge, 0, 0
  fleet.contended = false
  for _, holder in ipairs(all) do
    fleet.rate, fleet.burst = math.min(fleet.rate, holder.rate), math.min(fleet.burst, holder.burst)
    fleet.contended = fleet.contended or holder.want == WHOLE
  end
  for _, holder in ipairs(all) do
    local tokens = holder.tokens + refill(fleet, holder.held, holder.seen)
    fleet.stock = fleet.stock + math.max(0, math.min(tokens, room(fleet, holder.held)))
    fleet.debt = fleet.debt + math.max(0, -tokens)
  end
  -- Or a crash could cost a daily quota all of the day. A strict holder may have spent its tokens
  -- while it was cut off, and is promised that nobody spends them again.
  for _, holder in ipairs(dropped) do
    local tokens = holder.strict and math.min(0, holder.tokens) or holder.tokens
    fleet.tokens = fleet.tokens + tokens + refill(fleet, holder.held, holder.expires)
  end
end

-- Moves the share toward its target, and returns the tokens that come with it.
local function draw(fleet, me)
  local free, tokens = unheld(fleet), 0
  me.share = math.min(me.target, me.held + free)
  local gain = me.share - me.held
  if gain > 0 then
    tokens = math.min(fleet.tokens * gain / free, room(fleet, gain))
    hold(fleet, me, me.share)
  end
  if me.want == WHOLE then -- what has overflowed from the buckets of those with less to do
    local surplus = fleet.tokens - tokens - room(fleet, unheld(fleet))
    tokens = tokens + math.max(0, math.min(surplus, room(fleet, me.share) - me.tokens - tokens))
  end
  fleet.tokens = fleet.tokens - tokens
  return tokens
end

local function renew_quota(key, ask, recovering)
  local fleet, known = read(key, ask.id)
  fleet = fleet
    or {
      holders = 0, held = 0, planned = 0, rate = ask.rate, burst = ask.burst, tokens = ask.burst,
      refilled = now, stock = ask.burst, debt = 0, contended = false,
    }
  local me = known
    or { id = ask.id, serial = 0, held = 0, target = 0, active = 0, balance = ask.balance }

  if ask.serial > me.serial then
    local drawn = 0
    if not known then
      fleet.holders = fleet.holders + 1
      if ask.share > 0 and recovering then -- the ledger was lost, so its bucket is not a new one
        fleet.tokens = math.min(fleet.tokens, 0)
      elseif ask.share > 0 then -- it was taken for dead, and its tokens have gone to the others
        drawn = -math.max(0, ask.tokens)
      end
    end
    fleet.tokens = fleet.tokens + refill(fleet, unheld(fleet), fleet.refilled)
    fleet.tokens, fleet.refilled = fleet.tokens + me.balance - ask.balance, now
    if known and ask.leaving then -- its tokens are in the pool now
      fleet.stock = math.max(0, fleet.stock - math.max(0, me.tokens))
    end
    if ask.turn ~= me.turn or me.want == 0 then me.queued = now end
    if ask.want > 0 then me.active = now end
    me.serial, me.share, me.want, me.need = ask.serial, ask.share, ask.want, ask.need
    me.rate, me.burst, me.turn, me.tokens = ask.rate, ask.burst, ask.turn, ask.tokens + drawn
    me.seen, me.expires, me.strict = now, now + terms.quota_lease, terms.strict
    hold(fleet, me, ask.share)

    local planning = not (recovering or ask.leaving)
    if planning then
      plan(key, fleet, me, function(all, dropped)
        take_stock(fleet, all, dropped)
        divide_quota(fleet, all)
      end)
    end
    -- The pool may fill the room that the holders leave empty. Without a new plan, `stock` is old.
    local stock = fleet.stock + (planning and 0 or refill(fleet, WHOLE, fleet.planned))
    local most = math.max(room(fleet, unheld(fleet)), recovering and 0 or fleet.burst - stock)
    fleet.tokens = math.min(fleet.tokens, most)
    local granted = planning and draw(fleet, me) or 0
    me.tokens, me.balance = me.tokens + granted, ask.balance + drawn + granted
    fleet.stock = fleet.stock + granted
    write(key, fleet, me, ask.leaving)

    -- A missing key stands for a full bucket, so this one is kept until it would be full.
    local missing = fleet.burst - fleet.tokens + (fleet.holders > 0 and fleet.debt or 0)
    local life = math.ceil(1000 * missing / fleet.rate) + (fleet.holders > 0 and KEY_LIFE or 0)
    redis.call('PEXPIRE', key, math.min(life, LONGEST_LIFE))
  end

  local owed = me.share < NEAR * me.target or (me.share < me.need and me.need <= me.target)
  local owing = NEAR * me.held > me.target
  -- A bucket that fills quickly overflows while a turn is waiting to be taken up.
  local next_up = fleet.next_up == me.id and 1000 * fleet.burst / fleet.rate < RECENT
  local moving = not recovering and (owed or owing or next_up)
  local in_fleet = fleet.tokens + fleet.stock - fleet.debt + refill(fleet, WHOLE, fleet.planned)
  return {
    share = me.share, moving = moving, recovering = recovering,
    rate = fleet.rate, burst = fleet.burst, balance = me.balance, contended = fleet.contended,
    elsewhere = recovering and fleet.burst or math.min(in_fleet, fleet.burst) - me.tokens,
  }
end
