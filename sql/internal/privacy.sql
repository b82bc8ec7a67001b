-- Which of an entity's columns are private: excluded, left out of its allow-list, or masked.

-- The names in an entity's configuration that follow their columns through renames.
create or replace function rowcast._named_columns(entity rowcast._entities)
returns name[]
language sql immutable
return (entity).excluded_columns || (entity).included_columns || (entity).legal_entity_column
    || array(select jsonb_object_keys((entity).masked_columns)::name);

create or replace function rowcast._masks(given jsonb)
returns jsonb
language plpgsql stable as $$
begin
    if jsonb_typeof(given) <> 'object' then
        perform rowcast._refuse('masked_columns is not a JSON object', 'Write it like {"email": "hash"}.');
    end if;
    perform rowcast._refuse(format('there is no mask %L', value), 'The masks are hash, last4 and redact.')
    from jsonb_each_text(given)
    where (lower(value) in ('hash', 'last4', 'redact')) is not true;
    return coalesce((select jsonb_object_agg(key, lower(value)) from jsonb_each_text(given)), given);
end $$;

-- Each list is checked if it was given.
create or replace function rowcast._check_private_columns(
    entity rowcast._entities, excluded name[], included name[], masks jsonb)
returns void
language plpgsql stable as $$
declare
    key constant name[] := rowcast._key_columns(entity.relation);
begin
    perform rowcast._require_column(entity.relation, name)
    from unnest(excluded || included || array(select jsonb_object_keys(masks)::name)) name;
    perform rowcast._refuse(format('%I is part of the key, which every event carries', name), remedy)
    from unnest(key) name, lateral (values
        (name = any (excluded), 'Exclude other columns.'),
        (included <> '{}' and name <> all (included), 'Include it.'),
        (masks ->> name <> 'hash', 'Only the mask hash keeps keys apart.')) checks (failed, remedy)
    where failed;
    if entity.masked_columns ? entity.legal_entity_column then
        perform rowcast._refuse(
            format('%I is the legal entity column, by which events are routed', entity.legal_entity_column),
            'Mask other columns.');
    end if;
    perform rowcast._check_view_masks(entity);
end $$;

-- What rowcast keeps of a view's documents is never masked, since the database has no secret.
create or replace function rowcast._check_view_masks(entity rowcast._entities)
returns void
language plpgsql stable as $$
begin
    if entity.masked_columns <> '{}' and rowcast._is_view(entity.id) then
        perform rowcast._refuse(
            format('%I cannot be masked, because rowcast keeps its values for each document of %s', name, entity.name),
            'That is so for the key, for a filter''s columns, and for all under old_row => ''full''. '
            'Mask it in the view instead.')
        from unnest(rowcast._key_columns(entity.relation) || (rowcast._document_columns(entity)).kept) name
        where entity.masked_columns ? name;
    end if;
end $$;

-- Without the secret the daemon stops reading at the first hashed column.
create or replace function rowcast._check_mask_secret()
returns void
language plpgsql stable as $$
declare
    remedy constant text :=
        'Give the daemon the systemd credential mask or the variable ROWCAST_SECRET_MASK, and restart it.';
begin
    if not exists (select from rowcast._leader) then
        raise warning 'a hashed column takes the secret mask, and a daemon without it will not read'
            using hint = remedy;
    elsif not (select has_mask_secret from rowcast._leadership) then
        perform rowcast._refuse(
            'a hashed column takes the secret mask, which the running daemon lacks', remedy,
            'object_not_in_prerequisite_state');
    end if;
end $$;

-- For a table that has rows of an entity's, and may become one of its own through a pattern.
create or replace function rowcast._pass_on_private_columns(source rowcast._entities, heir regclass)
returns void
language plpgsql as $$
declare
    target bigint;
begin
    if (source.excluded_columns, source.masked_columns) = ('{}'::name[], '{}'::jsonb)
        and source.included_columns is null
    then
        return;
    end if;
    target := rowcast._table_entity_id(heir);
    update rowcast._entities
    set excluded_columns = array(select distinct unnest(source.excluded_columns || excluded_columns)),
        included_columns = coalesce(included_columns, source.included_columns),
        masked_columns = source.masked_columns || masked_columns
    where id = target;
    perform rowcast._number_columns(target, rowcast._named_columns(rowcast._entity(target)));
end $$;

-- Stored events have only the masked values.
create or replace function rowcast._check_filters_of_stored(target bigint, destination bigint)
returns void
language plpgsql as $$
declare
    entity constant rowcast._entities := rowcast._entity(target);
    shape constant rowcast._entity_shapes := rowcast._shape(entity);
begin
    perform rowcast._refuse(
        format('the activation of %s filters by %I, whose values stored events do not have', entity.name, used.name),
        'Send them to an endpoint without that filter, or start a backfill.')
    from unnest(rowcast._present_routes(entity, destination)) a, rowcast._filtered_columns(a) used
    where shape.masks ? used.name or used.name = any (shape.hidden_columns);
end $$;
