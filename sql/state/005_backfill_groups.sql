-- Backfills of one group may run at the same time. It is named by the id of its first.
alter table rowcast._backfills add group_id bigint;
