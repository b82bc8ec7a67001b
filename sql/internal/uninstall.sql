-- Whether the slot holds a change to an activated table, or a business event, from after the checkpoint.
create or replace function rowcast._has_unread_changes()
returns boolean
language plpgsql as $$
begin
    if exists (select from rowcast._stream_gaps) then
        return false;
    end if;
    return (
        select coalesce(bool_or(is_unread and is_change), false) or sum(messages) >= 100000
        from rowcast._checkpoint c, lateral (
            select count(*) as messages,
                   bool_or(kind = 'C' and lsn > c.lsn) as is_unread,
                   bool_or(case
                       when kind not in ('I', 'U', 'D', 'T') then false
                       when substr(data, case kind when 'T' then 7 else 2 end, 4)
                            = oidsend('rowcast._signals'::regclass)
                           then position('t\000\000\000\005event'::bytea in data) = 9
                       else substr(data, 2, 4) <> oidsend('rowcast._switches'::regclass)
                   end) as is_change
            from pg_logical_slot_peek_binary_changes(
                     c.slot, null, 100000, 'proto_version', '1', 'publication_names', 'rowcast'),
                 chr(get_byte(data, 0)) kind
            group by xid::text) transactions);
end $$;

create or replace function rowcast._check_uninstall(discard boolean)
returns void
language plpgsql as $$
declare
    dependents constant text := (
        select string_agg(distinct pg_describe_object(d.classid, d.objid, 0), ', ')
        from pg_depend d, pg_identify_object(d.classid, d.objid, 0) object
        where d.deptype = 'n'
          and d.classid not in ('pg_event_trigger'::regclass, 'pg_publication_rel'::regclass)
          and (d.refclassid, d.refobjid) in (
              select tableoid, oid from pg_class where relnamespace = 'rowcast'::regnamespace
              union all
              select tableoid, oid
              from pg_proc
              where pronamespace in ('rowcast'::regnamespace, 'rowcast_handlers'::regnamespace))
          and object.identity !~ '(^| on | for )rowcast\.');
begin
    if exists (select from rowcast._leader) or exists (select from rowcast._slot where active_pid is not null) then
        perform rowcast._refuse('the daemon is running', 'Stop it first.', 'object_in_use');
    elsif not discard and (
        exists (select from rowcast._waiting)
        or exists (select from rowcast._errors)
        or exists (select from rowcast._scheduled)
        or exists (select from rowcast._dirty join rowcast._views using (reading_id) where origin ? 'lsn')
        or rowcast._has_unread_changes()
    ) then
        perform rowcast._refuse(
            'some events have not been delivered: they are unread, scheduled, in the backlog or in the error log',
            'Run the daemon and "rowcast wait" first, or give --discard to lose them.',
            'object_in_use');
    elsif dependents is not null then
        perform rowcast._refuse(
            format('these would be dropped with rowcast: %s', dependents),
            'Drop or change them first.',
            'dependent_objects_still_exist');
    end if;
end $$;

create or replace function rowcast._drop_everything()
returns void
language plpgsql set client_min_messages = warning as $$
declare
    slots constant name[] := array(
        select slot_name from rowcast._slot union select slot_name from rowcast._slot_copies);
begin
    perform rowcast._reconcile(id, 6) from rowcast._entities;
    perform set_config('rowcast.reconciling', 'on', true);
    drop event trigger if exists rowcast_guard;
    drop publication if exists rowcast;
    drop schema rowcast, rowcast_handlers cascade;
    -- Last, because it cannot be rolled back.
    perform pg_drop_replication_slot(slot) from unnest(slots) slot;
end $$;

-- A transaction for each table, so that waiting for a busy one keeps no other locked.
create or replace procedure rowcast._uninstall(discard boolean)
language plpgsql as $$
declare
    target bigint;
begin
    perform rowcast._check_uninstall(discard);
    delete from rowcast._tails;
    delete from rowcast._patterns;
    for target in select id from rowcast._entities loop
        update rowcast._activations
        set active = false
        where entity_id = target;
        perform rowcast._reconcile(target, 6), rowcast._switch(target);
        commit;
    end loop;
    perform rowcast._drop_everything();
end $$;
