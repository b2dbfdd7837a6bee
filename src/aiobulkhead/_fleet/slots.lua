-- The ledger of a cap on concurrent calls. Its records are version 1 of a stored format: processes
-- of every release read and write them side by side, so no field may change its meaning.

local TURN = 2 * terms.renew_interval -- with an odd slot; shorter leaves it idle in more hand-overs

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

local function divide_slots(fleet, all)
  local busy, recent = {}, {}
  fleet.cap = math.huge
  for _, holder in ipairs(all) do
    fleet.cap = math.min(fleet.cap, holder.total)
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
  end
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

local function renew_slots(key, ask, recovering)
  local fleet, known = read(key, ask.id)
  fleet = fleet or { holders = 0, held = 0, cap = ask.total, level = 0, next_up = 0, planned = 0 }
  local me = known
    or { id = ask.id, serial = 0, held = 0, target = 0, active = 0, turn_began = now }

  -- A request that was delayed or sent twice is no longer the holder's word, and changes nothing.
  if ask.serial > me.serial then
    if not known then fleet.holders = fleet.holders + 1 end
    me.serial, me.share, me.want, me.total = ask.serial, ask.share, ask.want, ask.total
    me.expires, fleet.cap = now + terms.lease, math.min(fleet.cap, ask.total)
    hold(fleet, me, math.max(ask.share, ask.in_flight))
    take_turns(fleet, me)
    if not (recovering or ask.leaving) then
      plan(key, fleet, me, function(all) divide_slots(fleet, all) end)
      me.share = math.min(me.target, me.held + math.max(0, fleet.cap - fleet.held))
      hold(fleet, me, math.max(me.held, me.share))
    end
    write(key, fleet, me, ask.leaving)
    redis.call('PEXPIRE', key, fleet.holders > 0 and KEY_LIFE or 0)
  end

  -- A slot is idle while it changes hands, so those at both ends of a hand-over ask again soon.
  local owed = me.share < math.min(me.target, math.max(1, me.want))
  local owing = me.held > me.target and fleet.held >= fleet.cap
  local next_up = me.share == 0 and me.want > 0 and me.queued <= fleet.next_up
  local moving = not recovering and (owed or owing or next_up)
  return { share = me.share, moving = moving, recovering = recovering, total = fleet.cap }
end
