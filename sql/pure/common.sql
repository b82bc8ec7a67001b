-- The routines of this folder read only their arguments and the system catalogs, so anyone may execute them, as the
-- readers of a view must. Each pins its search_path, or has a body whose names were resolved when it was made.

create or replace function rowcast._refuse(message text, remedy text, code text default 'invalid_parameter_value')
returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    raise exception using message = message, hint = remedy, errcode = code;
end $$;

create or replace function rowcast._installer()
returns regrole
language sql stable
return (select nspowner from pg_namespace where nspname = 'rowcast');

-- Decoding ignores privileges and row-level security, so the API has to honour them.
create or replace function rowcast._may_read(role regrole, relation regclass)
returns boolean
language sql stable
return coalesce(
    (select every(
         has_table_privilege(r.oid, c.oid, 'select')
         and (c.oid <> relation or has_schema_privilege(r.oid, c.relnamespace, 'usage'))
         and (not c.relrowsecurity or r.rolsuper or r.rolbypassrls
              or pg_has_role(r.oid, c.relowner, 'usage') and not c.relforcerowsecurity))
     from pg_roles r, pg_class c
     where r.oid = role and c.oid = any (array(
         -- A view with security_invoker lends its reader no rights.
         with recursive inside (oid, is_checked) as (
             select relation::oid, true
             union
             select refobjid, exists (
                 select
                 from pg_class, pg_options_to_table(reloptions)
                 where pg_class.oid = ev_class and option_name = 'security_invoker' and option_value ~* '^(t|y|on|1)')
             from inside
             join pg_rewrite rule on (ev_class, ev_type) = (inside.oid, '1')
             join pg_depend on (classid, objid, refclassid) = (rule.tableoid, rule.oid, 'pg_class'::regclass)
             where refobjid <> ev_class)
         select oid from inside where is_checked))),
    -- What was stored from a table that is gone belongs to the installer.
    pg_has_role(role, rowcast._installer(), 'usage'),
    false);

create or replace function rowcast._may_read_entity(
    role regrole, privileges text[], name text, relation regclass, business boolean)
returns boolean
language sql stable
return case
    when name = 'rowcast.audit' then privileges && '{view_security,manage_security}'
    else business or rowcast._may_read(role, relation) end;

create or replace function rowcast._version_number(version text)
returns integer
language plpgsql immutable strict set search_path = pg_catalog, pg_temp as $$
begin
    if version !~* '^v?[1-9]\d{0,5}$' then
        perform rowcast._refuse(format('%L is not a version', version), 'Write v1, v2 and so on.');
    end if;
    return ltrim(version, 'vV')::integer;
end $$;

-- A list as it is typed into a command or a form.
create or replace function rowcast._list(typed text)
returns text[]
language sql immutable
return string_to_array(regexp_replace(trim(typed), '\s*,\s*', ',', 'g'), ',');

-- A row's key as it is typed, in the form that history keeps: without spaces, its columns in alphabetical order.
create or replace function rowcast._row_key(typed text)
returns text
language plpgsql immutable set search_path = pg_catalog, pg_temp as $$
begin
    return (
        select '{' || string_agg(to_json(key) || ':' || value, ',' order by key collate "C") || '}'
        from json_each(regexp_replace(typed, '("(?:[^"\\]|\\.)*")|\s+', '\1', 'g')::json));
exception when data_exception then
    return null;
end $$;

-- How the error log is searched, in any collation. Without a search everything matches.
create or replace function rowcast._mentions(search text, cause text, event text default null)
returns boolean
language sql stable
return search is null or strpos(lower(concat(event, ' ', cause) collate "C"), lower(search collate "C")) > 0;

-- Causes that differ only in their long numbers are one.
create or replace function rowcast._cause_group(cause text)
returns text
language sql immutable
return translate(regexp_replace(left(cause, 300) collate "C", '\d{4,}', 'N', 'g'), E'\r\n', '  ');

-- A key as it is typed: a JSON object, or else the value of its one column.
create or replace function rowcast._typed_key(typed text)
returns jsonb
language plpgsql stable strict set search_path = pg_catalog, pg_temp as $$
begin
    return case when typed ~ '^\s*\{' then typed::jsonb else to_jsonb(typed) end;
exception when data_exception then
    return to_jsonb(typed);
end $$;

create or replace function rowcast._micros(moment timestamptz)
returns bigint
language sql stable
return extract(epoch from moment) * 1000000;

-- A setting's count, milliseconds or bytes. Null for anything else.
create or replace function rowcast._amount(kind text, value text)
returns numeric
language sql stable
return case
    when kind in ('hosts', 'log or drop', 'commit or strict') or value = 'off' then null
    when kind = 'size' then pg_size_bytes(value)
    when kind = 'integer' or value ~ '^\d+$' then value::bigint
    else round(extract(epoch from value::interval) * 1000) end;

-- The scheme, user, password, hosts, path and query. Null if it is no URL.
create or replace function rowcast._url_parts(url text)
returns text[]
language sql immutable
return regexp_match(url, '^([^:]+)://(?:([^:/?#\s]*)(?::([^/?#\s]*))?@)?([^@/?#]*)(/[^?#\s]*)?(\?[^#\s]*)?$');

-- The events of one batch, in either of the formats of src/store/batch.rs.
create or replace function rowcast._unpack(format smallint, batch bytea)
returns table (control_number bigint, event text, legal_entity text, former_legal_entity text, body text)
language sql stable rows 400
begin atomic
    select (head ->> 0)::bigint, head ->> 1, head ->> 2, head ->> 3, substr(line, strpos(line, E'\t') + 1)
    from string_to_table(convert_from(batch, 'UTF8'), E'\n') line,
         lateral (select split_part(line, E'\t', 1)::jsonb offset 0) h (head)
    where format = 2
    union all
    -- The head is cut off as text, because the json operators refuse a \u0000 anywhere.
    select (head ->> 'control_number')::bigint, head ->> 'event', head ->> 'legal_entity', null, line
    from string_to_table(convert_from(batch, 'UTF8'), E'\n') line,
         lateral (select (left(line, strpos(line, ',"source":"') - 1) || '}')::jsonb offset 0) h (head)
    where format = 1;
end;

-- The key of an event's body. It is cut out as text, because the json operators refuse a \u0000 anywhere.
create or replace function rowcast._stored_key(body text)
returns jsonb
language sql immutable
return (
    select part[2]::jsonb
    from regexp_match(
        left(body, 30000),
        ',"(key|data)":("(?:[^"\\]|\\.)*"|\{(?:[^"{}]|"(?:[^"\\]|\\.)*")*\})?') part
    where part[1] = 'key' and part[2] !~ '\\u0000');

-- How stored events are searched by key: by a JSON object, or by the value of a key that has only one.
create or replace function rowcast._has_key(shown jsonb, wanted jsonb)
returns boolean
language sql immutable
return wanted is null or case
    when jsonb_typeof(shown) is distinct from 'object' then shown #>> '{}' = wanted #>> '{}'
    when jsonb_typeof(wanted) = 'object'
        then array(select array[key, value] from jsonb_each_text(shown))
           = array(select array[key, value] from jsonb_each_text(wanted))
    else array(select value from jsonb_each_text(shown)) = array[wanted #>> '{}'] end;

-- A body template's strings, without their doubled braces.
create or replace function rowcast._body_strings(body text)
returns setof text
language sql immutable
begin atomic
    select regexp_replace(string #>> '{}', '\{\{|\}\}|(\{[^{}]+\})', '\1', 'g')
    from jsonb_path_query(body::jsonb, 'strict $.** ? (@.type() == "string")') string;
end;
