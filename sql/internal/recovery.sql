create or replace function rowcast._check_answer(answer text, above bigint)
returns void
language plpgsql as $$
declare
    stream_gap constant text := (select code from rowcast._stream_gaps limit 1);
begin
    if answer not in ('accept_gap', 'same_system', 'clone') then
        perform rowcast._refuse(
            format('%L is not an answer', answer),
            'The answers are accept_gap, same_system and clone.'
        );
    elsif above not between 0 and 9000000000000000 then
        perform rowcast._refuse('control numbers must stay below 2^53', 'Give a number up to 9000000000000000.');
    elsif stream_gap = 'no_slot_yet' then
        perform rowcast._require_slot();
    -- A restored base backup differs from its original only in having no slot.
    elsif stream_gap in ('copy', 'slot_missing') and (answer in ('same_system', 'clone')) is not true then
        perform rowcast._refuse(
            'rowcast cannot tell whether this database is the original or a copy',
            'If it is the one that consumers follow, give --same-system. '
                'If the original lives on, as with staging, give --clone.',
            'object_not_in_prerequisite_state'
        );
    elsif answer is null and (stream_gap is not null or exists (select from rowcast._partial_gaps)) then
        perform rowcast._refuse(
            'changes may be missing',
            'To go on without them, give --accept-gap; and --backfill to send the present rows.',
            'object_not_in_prerequisite_state'
        );
    elsif (stream_gap is not null or above is not null or answer = 'clone')
        and exists (select from rowcast._slot where active_pid is not null)
    then
        perform rowcast._refuse(
            format('process %s is reading the slot', (select active_pid from rowcast._slot)),
            'Stop it first. A halted daemon may keep running.',
            'object_in_use'
        );
    end if;
end $$;

create or replace function rowcast._disown_original()
returns void
language plpgsql as $$
begin
    perform rowcast._forget_endpoint(id) from rowcast._endpoints;
    delete from rowcast._backlog;
    delete from rowcast._errors;
    delete from rowcast._scheduled;
    -- They go at the next sweep.
    update rowcast._trace set stored_at = '-infinity';
    delete from rowcast._requests where endpoint_id is not null;
    update rowcast._installation
    set source = current_database(), identity = default;
end $$;

-- Mends all but the slot. Returns null if the checkpoint can stay, else whether the slot can.
create or replace function rowcast._recover(caller regrole, answer text, above bigint)
returns boolean
language plpgsql as $$
declare
    stream_gaps constant text[] := array(select code from rowcast._stream_gaps);
    publication_holds constant boolean := exists (select from rowcast._publication);
    has_been_altered constant boolean := exists (select from rowcast._partial_gaps where entity_id is null);
    entity rowcast._entities;
begin
    perform rowcast._check_answer(answer, above), rowcast._lock_routing();
    update rowcast._checkpoint
    set control_number = above
    where above > control_number;
    if answer is null then
        return null;
    elsif answer = 'clone' then
        perform rowcast._disown_original();
    end if;
    perform rowcast._cancel_backfills(entity_id, only_inactive => false)
    from (
        select null::bigint from rowcast._stream_gaps
        union
        select entity_id from rowcast._partial_gaps
    ) gaps (entity_id);
    if not publication_holds then
        perform rowcast._create_publication();
    end if;
    perform rowcast._audit(caller, 'recover', jsonb_build_object('answer', answer, 'above', above));
    delete from rowcast._table_states where 'copy' = any (stream_gaps);
    for entity in select * from rowcast._entities where not business loop
        -- A dump numbers the columns afresh.
        perform rowcast._number_columns(entity.id, rowcast._named_columns(entity)),
            rowcast._number_fields(entity.id)
        where 'copy' = any (stream_gaps);
        if rowcast._replacement(entity) is not null and not rowcast._is_view(entity.id) then
            perform rowcast._follow_name(entity);
        end if;
        perform rowcast._reconcile(entity.id, 6), rowcast._switch(entity.id);
        -- Raises, with the way out, if whatever took the table out of the publication is still there.
        perform rowcast._publish(caller, id)
        from rowcast._entities
        where id = entity.id
          and relation is not null
          and membership is null
          and rowcast._is_active(id)
          and not rowcast._is_view(id);
    end loop;
    perform rowcast._switch(id) from rowcast._entities where business;
    -- Their places in the stream may be in the gap.
    update rowcast._erasures
    set through = (select greatest(control_number, rowcast._micros(now())) from rowcast._checkpoint)
    where through is null and (stream_gaps <> '{}' or has_been_altered or answer = 'clone');
    perform rowcast._recover_readings() where stream_gaps <> '{}' or has_been_altered;
    delete from rowcast._checked;
    delete from rowcast._gaps where entity_id is not null;
    if stream_gaps = '{}' and answer <> 'clone' then
        update rowcast._checkpoint c
        set publication_edition = p.edition
        from rowcast._publication p
        where p.edition <> c.publication_edition;
        return null;
    end if;
    -- A slot that is only ahead still holds every change since; pg_upgrade leaves one so.
    return answer <> 'clone'
        and stream_gaps <@ '{copy,slot_moved}'
        and publication_holds
        and (
            stream_gaps = '{copy}'
            or (select publication_oid from rowcast._checkpoint) = (select oid from rowcast._publication)
        )
        and exists (
            select from rowcast._slot where plugin = 'pgoutput' and wal_status <> 'lost' and restart_lsn is not null
        );
end $$;
