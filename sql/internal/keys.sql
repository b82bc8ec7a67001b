-- A row's key as a caller gives it, and as events show it.

-- The text of each of its values. A key of one column may be given as that value. With `is_hashed`, the columns that
-- are masked must be given as their hashes.
create or replace function rowcast._key_texts(entity rowcast._entities, key jsonb, is_hashed boolean default false)
returns text[]
language plpgsql stable set TimeZone = 'UTC' set IntervalStyle = postgres set bytea_output = hex as $$
declare
    names constant name[] := coalesce(rowcast._key_columns(entity.relation), '{}');
    masks constant jsonb := (rowcast._shape(entity)).masks;
    part record;
    texts text[] := '{}'::text[];
begin
    if entity.business then
        return array[key #>> '{}'];
    elsif not exists (select from pg_class where oid = entity.relation) then
        texts := case jsonb_typeof(key)
            when 'object' then array(select value from jsonb_each_text(key))
            else array[key #>> '{}'] end;
        perform rowcast._refuse(
            format('the table of %s was dropped, so only a key of one value can be found', entity.name),
            'Search rowcast.backlog and rowcast.errors by their column key, and discard what must go.')
        where cardinality(texts) <> 1 or texts[1] is null;
        return texts;
    end if;
    if jsonb_typeof(key) <> 'object' and cardinality(names) = 1 then
        key := jsonb_build_object(names[1], key);
    end if;
    if names = '{}' then
        perform rowcast._refuse(format('%s has no key by which to find a row', entity.name), 'Give it a primary key.');
    elsif (jsonb_typeof(key) = 'object' and jsonb_strip_nulls(key) ?& names and key - names::text[] = '{}') is not true
    then
        perform rowcast._refuse(
            format('that is not a key of %s', entity.name),
            format('Give a JSON object of %s.', array_to_string(names, ' and ')));
    end if;
    for part in
        select attname, key ->> attname as value, base.oid as type,
               coalesce(nullif(atttypmod, -1), own.typtypmod) as modifier
        from pg_attribute
        join pg_type own on own.oid = atttypid
        cross join rowcast._base_type(atttypid) base (oid)
        where attrelid = entity.relation and attname = any (names)
        order by array_position(names, attname)
    loop
        if is_hashed and masks ? part.attname then
            perform rowcast._refuse(
                format('%I is hashed, and only the daemon can do that', part.attname),
                'Give the hash that events show, or use the command line.')
            where part.value !~ '^[0-9a-f]{64}$';
        -- Only built-in types, as in _literal. A length would cut a longer text down to another row's key.
        elsif part.type < 10000 and part.type not in ('text'::regtype, 'varchar'::regtype) then
            execute format('select to_json($1::%s) #>> ''{}''', format_type(part.type, part.modifier))
            into part.value
            using part.value;
        end if;
        texts := texts || part.value;
    end loop;
    return texts;
end $$;

-- Answers with the `key` as events show it; or, until the daemon has hashed it, with the `lookup` to ask for again.
create or replace function rowcast._look_up_key(caller regrole, entity text, key jsonb, lookup bigint)
returns jsonb
language plpgsql as $$
declare
    subject constant rowcast._entities := rowcast._entity(rowcast._entity_id(entity));
    names constant name[] := rowcast._key_columns(subject.relation);
    masks constant jsonb := (rowcast._shape(subject)).masks;
    given constant jsonb := case jsonb_typeof(key)
        when 'object' then key
        else jsonb_build_object(coalesce(names[1], ''), key) end;
    answer text[];
begin
    if not exists (select from unnest(names) name where masks ? name and given ->> name !~ '^[0-9a-f]{64}$') then
        return jsonb_build_object('key', key);
    end if;
    -- A hash of any value would tell which value any other entity's hash stands for.
    perform rowcast._require_read(caller, e.id)
    from rowcast._entities e
    where e.id = subject.id or e.masked_columns @? '$.* ? (@ == "hash")';
    if not exists (select from rowcast._leader, rowcast._leadership where has_mask_secret) then
        perform rowcast._refuse(
            format('the key of %s is hashed, and no daemon with the secret mask is running', subject.name),
            'Start it, or give the hash that events show.',
            'object_not_in_prerequisite_state');
    elsif lookup is null then
        insert into rowcast._key_lookups (asked_by, plain)
        values (caller, rowcast._key_texts(subject, key))
        returning id into lookup;
        perform rowcast._wake_daemon();
    end if;
    delete from rowcast._key_lookups
    where (id, asked_by) = (lookup, caller) and hashed is not null
    returning hashed into answer;
    return case when answer is null then jsonb_build_object('lookup', lookup) else jsonb_build_object('key', (
        select jsonb_object_agg(name, case when masks ? name then hash else plain end)
        from unnest(names, answer, rowcast._key_texts(subject, key)) parts (name, hash, plain))) end;
end $$;

create or replace function rowcast._save_hashed_keys(answers jsonb)
returns void
language plpgsql as $$
begin
    update rowcast._key_lookups l
    set plain = null, hashed = a.key
    from jsonb_to_recordset(answers) a (id bigint, key text[])
    where l.id = a.id and l.hashed is null;
end $$;
