-- The checks of the options that shape a message: `debezium` and `body`. Each says what is expected, if it is not that.

create or replace function rowcast._expected_debezium(given jsonb)
returns text
language plpgsql immutable as $$
declare
    added constant text :=
        '\s*(op|(source\.)?(ts_[mun]s|version|connector|name|snapshot|db|sequence|schema|table|txId|lsn|xmin))'
        '(:[^:,]+)?\s*';
    -- A list has the values, and a string is the JSON type.
    properties constant jsonb := '{
        "topic.prefix": "string",
        "decimal.handling.mode": ["precise", "double", "string"],
        "time.precision.mode":
            ["adaptive", "adaptive_time_microseconds", "connect", "isostring", "microseconds", "nanoseconds"],
        "binary.handling.mode": ["bytes", "base64", "base64-url-safe", "hex"],
        "interval.handling.mode": ["numeric", "string"],
        "hstore.handling.mode": ["json", "map"],
        "tombstones.on.delete": [true, false],
        "null.value": "string",
        "schemas.enable": [true, false],
        "key.schemas.enable": [true, false],
        "replace.null.with.default": [true, false],
        "unavailable.value.placeholder": "string",
        "unwrap": [true, false],
        "unwrap.delete.tombstone.handling.mode":
            ["drop", "tombstone", "delete-to-tombstone", "rewrite", "rewrite-with-tombstone"],
        "unwrap.add.fields": "string",
        "unwrap.add.fields.prefix": "string"}'::jsonb;
begin
    if jsonb_typeof(given) <> 'object' then
        return 'an object of Debezium''s properties, such as {"topic.prefix": "shop"}';
    end if;
    return (
        select min(case
            when allowed is null then format(
                'no %L. The properties are %s, and in TOML their names need quotes',
                key, (select string_agg(name, ', ' order by name) from jsonb_object_keys(properties) name))
            when allowed = '"string"' and jsonb_typeof(value) <> 'string' then format('%s as text', key)
            when allowed <> '"string"' and not allowed @> jsonb_build_array(value)
                then format('%s as one of %s', key, allowed)
            when key = 'topic.prefix' and value #>> '{}' !~ '^[A-Za-z0-9._-]{1,100}$'
                then 'topic.prefix as at most 100 letters, digits, _, . and -'
            when key = 'unwrap.add.fields' and value #>> '{}' !~ format('^(%s(,%1$s)*)?$', added)
                then 'unwrap.add.fields as op, ts_ms or fields of source, with commas between'
        end)
        from jsonb_each(given), jsonb_extract_path(properties, key) allowed);
end $$;

create or replace function rowcast._expected_body(body text)
returns text
language plpgsql immutable as $$
declare
    fields constant text[] := '{*,uuid,entity,control_number,event,version,category,legal_entity,source,time,
        transaction,transaction.id,transaction.lsn,transaction.index,transaction.last,correlation_id,acting_user,
        chain_depth,test,coalesced,key,old_key,still_exists,data,parameters,before,changed,unavailable,masked,
        malformed}'::text[];
begin
    return coalesce(
        (select 'each brace in its strings as part of a {field}, or doubled'
         from rowcast._body_strings(body) string
         where string !~ '^([^{}]|\{[^{}]+\})*$'
         limit 1),
        (select format('no field %L. %sThe fields are %s, and data.COLUMN', field[1],
                       rowcast._suggestion(field[1], fields), array_to_string(fields, ', '))
         from rowcast._body_strings(body) string, regexp_matches(string, '\{([^{}]+)\}', 'g') field
         where field[1] <> all (fields) and field[1] !~ '^(data|before|key|old_key|parameters)\..'
         limit 1));
exception when invalid_text_representation or untranslatable_character then
    return 'JSON, such as {"id": "{control_number}", "row": "{data}"}';
end $$;
