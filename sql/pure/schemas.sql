-- An event's JSON Schema, in three parts, so that an AsyncAPI document can share two of them among its messages.

create or replace function rowcast._data_schema(version rowcast._versions)
returns jsonb
language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
    return (
        select jsonb_build_object(
            'type', 'object',
            'properties', coalesce(jsonb_object_agg(
                name,
                jsonb_strip_nulls(jsonb_build_object('description', label)) || case
                    when nullable and schema ? 'type'
                        then schema || jsonb_build_object('type', schema -> 'type' || '["null"]')
                    else schema
                end), '{}'),
            -- Any of a row's columns can be unavailable.
            'required', coalesce(jsonb_agg(name) filter (where version.event <> '' and not nullable), '[]'))
        from jsonb_to_recordset(version.fields) field (name text, label text, nullable boolean, schema jsonb));
end $$;

-- `business`, or the last word of a table's event.
create or replace function rowcast._event_kind(name text, version rowcast._versions)
returns text
language sql immutable
return case (version).event when '' then split_part(name, '.', -1) else 'business' end;

-- What all events of one kind have.
create or replace function rowcast._envelope_schema(kind text, is_view boolean)
returns jsonb
language sql stable
return jsonb_build_object(
    'type', 'object',
    'properties', '{
        "control_number": {"type": "integer", "minimum": 0, "maximum": 9007199254740991},
        "category": {"type": "string"},
        "legal_entity": {"type": "string"},
        "source": {"type": "string"},
        "time": {"type": "string", "format": "date-time"},
        "transaction": {
            "type": "object",
            "properties": {
                "id": {"type": "integer"}, "lsn": {"type": "string"},
                "index": {"type": "integer"}, "last": {"const": true}},
            "required": ["id", "lsn"]},
        "correlation_id": {"type": "string"},
        "acting_user": {"type": "string"},
        "chain_depth": {"type": "integer"},
        "test": {"const": true}}'::jsonb
        || case kind
            when 'business' then '{"key": {"type": "string"}, "parameters": {"type": "object"}}'::jsonb
            when 'truncated' then '{}'
            when 'altered' then '{"data": {
                "type": "object",
                "properties": {
                    "columns": {"type": "array", "items": {
                        "type": "object",
                        "properties": {"name": {"type": "string"}, "type": {"type": "string"}},
                        "required": ["name", "type"]}},
                    "values_changed": {"type": "boolean"},
                    "dropped": {"const": true}}}}'
            else '{
                "key": {"type": "object"},
                "unavailable": {"type": "array", "items": {"type": "string"}},
                "malformed": {"type": "array", "items": {"type": "string"}},
                "coalesced": {"type": "integer"},
                "masked": {"type": "object"},
                "lsn": {"type": "integer"}}'
        end
        || case kind
            when 'updated'
                then '{"changed": {"type": "array", "items": {"type": "string"}}, "old_key": {"type": "object"}}'::jsonb
            when 'deleted' then '{"still_exists": {"const": true}}'
            else '{}'
        end,
    'required', '["control_number", "event", "version", "category", "source", "time"]'::jsonb
                || case when is_view then '[]' else '["transaction"]' end::jsonb
                || case kind when 'truncated' then '[]' else '["data"]' end::jsonb);

-- What one event adds to its envelope. `data` is its data's schema, or a reference to that.
create or replace function rowcast._own_properties(name text, version integer, kind text, data jsonb)
returns jsonb
language sql stable
return jsonb_build_object(
        'event', jsonb_build_object('const', name), 'version', jsonb_build_object('const', 'v' || version))
    || case
        when kind in ('truncated', 'altered') then '{}'
        when kind = 'updated' then jsonb_build_object('data', data, 'before', data)
        else jsonb_build_object('data', data)
    end;

create or replace function rowcast._schema(name text, description text, version rowcast._versions, relation regclass)
returns jsonb
language sql stable
return (
    select jsonb_strip_nulls(jsonb_build_object('title', name, 'description', description))
        || jsonb_set(envelope, '{properties}', envelope -> 'properties'
            || rowcast._own_properties(name, (version).version, kind, rowcast._data_schema(version)))
    from rowcast._event_kind(name, version) kind,
         rowcast._envelope_schema(kind, exists (select from pg_class where oid = relation and relkind = 'v')) envelope);

-- AsyncAPI allows only some characters in a component's name.
create or replace function rowcast._component_name(name text, version integer)
returns text
language sql stable
return case
    when name collate "C" ~ '[^A-Za-z0-9._-]'
        then concat(regexp_replace(name, '[^A-Za-z0-9._-]', '_', 'g'), '.v', version, '.', left(md5(name), 8))
    else concat(name, '.v', version)
end;
