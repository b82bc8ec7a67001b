-- Erasing a row: its events, up to the end of the erasing transaction, keep only their key.
--
-- Invariant: the daemon strips each event that _erasures names before it sends or stores it, and a request has it
-- rewrite those that are stored already. An erasure goes only once that is done, and no replay can bring its events.

create or replace function rowcast._erase(caller regrole, entity text, key jsonb)
returns void
language plpgsql as $$
declare
    most_pending constant integer := 100000;
    subject constant rowcast._entities := rowcast._entity(rowcast._entity_id(entity));
    texts text[];
    erasure bigint;
begin
    perform rowcast._require_read(caller, subject.id), rowcast._require_slot();
    perform rowcast._refuse(format('%s is a business subject, and has no rows', entity), 'Discard its events instead.')
    where subject.business;
    perform rowcast._refuse(
        format('endpoint %s has yet to read the slot %s, whose changes cannot be erased', p.name, p.slot),
        'Take over first, or clear its option take_over.',
        'object_not_in_prerequisite_state')
    from rowcast._awaiting_endpoints p
    where not rowcast._is_view(subject.id)
      and p.id in (select endpoint_id from rowcast._activations where entity_id = subject.id and active);
    texts := rowcast._key_texts(subject, _erase.key);
    insert into rowcast._erasures (entity_id, key, foldings)
    values (subject.id, texts, array(
        select rowcast._folding(atttypid)
        from unnest(rowcast._key_columns(subject.relation)) with ordinality parts (name, place)
        join pg_attribute on (attrelid, attname) = (subject.relation, name)
        order by place))
    returning id into erasure;
    if erasure - (select min(id) from rowcast._erasures) >= most_pending then
        perform rowcast._refuse(
            format('%s erasures are waiting for the daemon', most_pending),
            'Run "rowcast wait" before you erase more.',
            'program_limit_exceeded');
    end if;
    perform rowcast._forget_document(subject, texts) where rowcast._is_view(subject.id);
    perform rowcast._request_redaction(subject.id), rowcast._signal('erase', erasure::text);
    perform rowcast._audit(caller, 'erase', jsonb_build_object('entity', entity, 'key', case
        when not (rowcast._shape(subject)).masks ?| rowcast._key_columns(subject.relation) then _erase.key end));
end $$;

-- What says where its `deleted` goes is kept, and goes with that.
create or replace function rowcast._forget_document(entity rowcast._entities, texts text[])
returns void
language plpgsql as $$
declare
    needed name[];
begin
    entity.old_row := 'key';
    needed := (rowcast._document_columns(entity)).kept;
    perform rowcast._lock_reading(id) from rowcast._readings where entity_id = entity.id;
    update rowcast._documents d
    set kept = (select json_object_agg(c.key, c.value) from json_each(d.kept::json) c where c.key = any (needed)),
        skipped = null
    where reading_id in (select id from rowcast._readings where entity_id = entity.id)
      and d.key = rowcast._document_key(entity, texts);
end $$;

-- A view's keys are kept in their types' own text, which for a few types is not that of their JSON.
create or replace function rowcast._document_key(entity rowcast._entities, texts text[])
returns text
language sql stable
return (
    select case count(*) when 1 then min(own) else to_json(array_agg(own order by place))::text end
    from unnest(texts, rowcast._key_columns((entity).relation)) with ordinality parts (shown, name, place)
    join pg_attribute on (attrelid, attname) = ((entity).relation, name)
    cross join lateral (
        select case (select rowcast._type_kind(t) from pg_type t where oid = rowcast._base_type(atttypid))
            when 'boolean' then left(shown, 1)
            when 'timestamp' then replace(replace(shown, 'T', ' '), '+00:00', '+00')
            else shown end) texts (own));

create or replace function rowcast._save_erasures(reached jsonb)
returns void
language plpgsql as $$
begin
    update rowcast._erasures e
    set through = r.through
    from jsonb_to_recordset(reached) r (id bigint, through bigint)
    where e.id = r.id and e.through is null;
end $$;

create or replace function rowcast._sweep_erasures()
returns void
language plpgsql as $$
begin
    delete from rowcast._key_lookups where asked_at not between now() - interval '1 minute' and clock_timestamp();
    delete from rowcast._erasures
    where through <= (select control_number from rowcast._checkpoint)
      and entity_id not in (select entity_id from rowcast._requests where endpoint_id is null);
end $$;
