-- The kinds of endpoint, and the checks of their URLs and options. No message quotes a URL or a value.

create or replace view rowcast._kinds (scheme, kind, form, options, bundles, for_subscribers) as
with shared (options) as (values ('{format,prefix,max_bytes,body,debezium}'::text[]))
select scheme, kind, form,
       own || '{take_over}'::text[] || case when kind <> 'history' then shared.options end
           || case when 'ca_file' = any (own) then '{cert_file,key_file}'::text[] end
           -- Kafka orders only within a partition, which it picks by the row's key.
           || case when bundles and kind <> 'kafka' then '{bundle_by}'::text[] end,
       bundles, for_subscribers
from shared, (
    values
        ('{amqp,amqps}'::text[], 'amqp', 'amqp://user@host:port/vhost',
            '{secret,exchange,exchange_type,queue,routing_key,message_id,headers,static_headers,content_type,priority,
              expiration,ca_file}'::text[], true, true),
        ('{rabbitmq-stream,rabbitmq-stream+tls}', 'stream', 'rabbitmq-stream://user@host:port/vhost',
            '{secret,stream,partitions,headers,ca_file}', false, true),
        ('{https}', 'webhook', 'https://host/path', '{secret,headers,parallel,proxy,ca_file}', true, true),
        ('{http}', 'webhook', 'http://host/path', '{secret,headers,parallel,proxy}', true, false),
        ('{eventgrid}', 'eventgrid', 'eventgrid://topic.region-1.eventgrid.azure.net',
            '{secret,topic,data_as,parallel,proxy,ca_file}', false, true),
        ('{amqp1,amqp1s}', 'amqp1', 'amqp1://user@host:port',
            '{secret,address,session_id,headers,ca_file}', true, true),
        ('{sb}', 'amqp1', 'sb://policy@namespace.servicebus.windows.net/queue',
            '{secret,address,session_id,headers,ca_file}', true, true),
        ('{kafka,kafka+tls}', 'kafka', 'kafka://host:port', '{secret,topic,headers,properties,ca_file}', true, false),
        ('{history}', 'history', null, '{}', false, false),
        ('{stdout}', 'stdout', null, '{}', true, false),
        ('{noop}', 'noop', null, '{}', true, false)
) kinds (schemes, kind, form, own, bundles, for_subscribers), unnest(schemes) scheme
union all
select scheme, 'custom', null, '{secret,bundle_by,take_over}' || c.options || shared.options, true, false
from rowcast._custom_kinds c, shared;

create or replace function rowcast._register_kinds(kinds jsonb)
returns void
language plpgsql as $$
begin
    perform rowcast._refuse(
        format('%L cannot be the scheme of a custom endpoint', scheme),
        'Use lower-case letters, and no built-in scheme.'
    )
    from jsonb_to_recordset(kinds) k (scheme text)
    where scheme !~ '^(?!sql$)[a-z][a-z0-9+.-]*$'
        or scheme in (select scheme from rowcast._kinds where kind <> 'custom');
    insert into rowcast._custom_kinds
    select * from jsonb_to_recordset(kinds) k (scheme text, options text[])
    on conflict (scheme) do update
    set options = excluded.options;
end $$;

create or replace function rowcast._kind(url text)
returns rowcast._kinds
language sql stable
return (select k from rowcast._kinds k where scheme = split_part(url, ':', 1));

-- What Azure's portal gives, as a URL.
create or replace function rowcast._from_azure(given text)
returns text
language sql immutable
return case
    when given ~* '(^|;)\s*Endpoint=sb://' then concat(
        case when given ~* 'UseDevelopmentEmulator=true' then 'amqp1' else 'sb' end,
        '://',
        substring(given from '(?i)SharedAccessKeyName=([^;]*)'),
        ':' || replace(replace(substring(given from '(?i)SharedAccessKey=([^;]*)'), '%', '%25'), '/', '%2F'),
        '@',
        substring(given from '(?i)Endpoint=sb://([^;/]*)'),
        case when given !~* 'UseDevelopmentEmulator=true' then '/' || substring(given from '(?i)EntityPath=([^;]*)') end
    )
    else regexp_replace(given, '^https(?=://([^/]*@)?[^/@]+\.eventgrid\.azure\.[a-z]+(/|$))', 'eventgrid', 'i')
end;

create or replace function rowcast._names_a_secret(name text)
returns boolean
language sql immutable
return name ~* '(^|[-_])(auth|authorization|code|sig)$|cookie|passw|passphrase|secret|signature$|token$|key$'
    '|key\.pem|oauthbearer\.config';

-- Checks a URL and takes its secrets out. An HTTP query counts as one, unless it only refers to them.
create or replace function rowcast._split_url(
    given text,
    out url text,
    out password text,
    out query text,
    out address text)
language plpgsql stable as $$
declare
    host constant text := '(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?';
    whole constant text := rowcast._from_azure(trim(given, E' \t\r\n'));
    parts constant text[] := rowcast._url_parts(whole);
    kind constant rowcast._kinds := rowcast._kind(lower(whole));
    is_http constant boolean := kind.kind in ('webhook', 'eventgrid');
begin
    if kind.scheme is null then
        perform rowcast._refuse(
            case
                when whole ~ '^[A-Za-z][A-Za-z0-9+.-]*://' then 'the URL''s scheme is not a kind of endpoint'
                else 'the URL is malformed'
            end,
            format(
                'Write it like amqp://user@host:port/vhost. The schemes are %s.',
                (select string_agg(scheme, ', ') from rowcast._kinds)
            )
        );
    elsif kind.kind = 'custom' then
        url := kind.scheme || regexp_replace(substr(whole, length(kind.scheme) + 1), '^(://[^:/?#@]*):[^/?#]*@', '\1@');
        password := substring(whole from '^[^:]+://[^:/?#@]*:([^/?#]*)@');
        return;
    elsif kind.form is null then
        perform rowcast._refuse('the URL is malformed', format('Write only %s: with nothing after it.', kind.scheme))
        where whole !~ '^\w+(:/*)?$';
        url := kind.scheme || ':';
        return;
    elsif parts is null
        or parts[4] !~ format(case when is_http then '^%s$' else '^%s(,%1$s)*$' end, host)
        or whole ~ '%(?![0-9A-Fa-f]{2})'
        or exists (
            select from regexp_matches(parts[4], ':(\d+)(?:,|$)', 'g') port where port[1]::int not between 1 and 65535
        )
        -- It may be what follows a slash in a password.
        or parts[5] ~ '@' and (not is_http or parts[4] ~ ':\d+$')
        or parts[5] ~ (case when kind.kind = 'kafka' then '/.' when not is_http and kind.scheme <> 'sb' then '/.*/' end)
        or length(whole) > 8000
    then
        perform rowcast._refuse(
            'the URL is malformed',
            concat(
                'Write ', kind.form,
                case when not is_http then ', with a comma between hosts' end,
                '. Escape special characters, as in %2f for / and %40 for @.'
            )
        );
    elsif kind.kind = 'amqp'
        and parts[6] !~ '^(\?(heartbeat|frame_max)=\d{1,6})(&(heartbeat|frame_max)=\d{1,6})*$'
    then
        perform rowcast._refuse(
            'the URL has an unknown parameter',
            'The parameters are heartbeat and frame_max, each a number.'
        );
    elsif kind.kind <> 'amqp' and not is_http and parts[6] is not null then
        perform rowcast._refuse('the URL has an unknown parameter', 'This kind takes options instead.');
    elsif parts[6] ~ '\{secret\.' then
        perform rowcast._refuse(
            format('a query that names a secret is shown to others, and its %s looks like another', pair[1]),
            'Write that as {secret.NAME} too.'
        )
        from regexp_matches(parts[6], '[?&]([^=&]+)=([^&]*)', 'g') pair
        where rowcast._names_a_secret(pair[1]) and pair[2] !~ '\{secret\.';
    end if;
    password := parts[3];
    query := case when is_http and parts[6] !~ '\{secret\.' then nullif(substr(parts[6], 2), '') end;
    address := case when kind.scheme = 'sb' then nullif(substr(parts[5], 2), '') end;
    -- AMQP's specification reads a bare trailing slash as a vhost with an empty name, which nobody means.
    url := concat(
        kind.scheme, '://', nullif(parts[2], '') || '@', parts[4],
        case when address is null then nullif(parts[5], '/') end,
        case when query is null then parts[6] end
    );
end $$;

create or replace function rowcast._expected_template(option text, template text)
returns text
language sql immutable
return (
    select format('text with {%s} or {data.COLUMN} in it', array_to_string(names, '}, {'))
    from array_cat(
        '{event,entity,category,legal_entity,source}'::text[],
        case option
            when 'message_id' then '{control_number,installation,uuid}'::text[]
            when 'session_id' then '{key}'
            when 'routing_key' then '{topic,key}'
            when 'topic' then '{topic}'
        end) names
    where (template ~ format('^([^{}]|\{(%s|data\.[^{}]+)\})*$', array_to_string(names, '|'))) is not true);

-- What an option's value should be, if it is not.
create or replace function rowcast._expected(kind text, name text, value jsonb)
returns text
language plpgsql stable as $$
declare
    word constant text := case when jsonb_typeof(value) = 'string' then value #>> '{}' end;
    number constant numeric := case when value::text ~ '^\d+$' then value::numeric end;
    is_map constant boolean := name in ('properties', 'static_headers') or name = 'headers' and kind = 'webhook';
    entry record;
begin
    if is_map and jsonb_typeof(value) = 'object' then
        for entry in select key, e.value #>> '{}' as text, jsonb_typeof(e.value) as type from jsonb_each(value) e loop
            if rowcast._names_a_secret(entry.key) and entry.text !~ '\{secret\.' then
                return format('%s as {secret.NAME}, because options can be read by others', entry.key);
            elsif name = 'headers' and (
                entry.key !~ '^[A-Za-z0-9_.-]+$'
                or entry.type <> 'string'
                or entry.text !~ '^[ -~]*$'
                or entry.key ~* '^(host|content-(length|type)|transfer-encoding|connection'
                    '|webhook-(id|timestamp|signature))$'
            ) then
                return format(
                    'each header as printable ASCII text, and none that rowcast sets itself, unlike %L',
                    entry.key
                );
            elsif name = 'static_headers' and (
                entry.type in ('object', 'array', 'null')
                or entry.key !~ '^(?!B?CC$)[!-~]{1,128}$'
                or octet_length(value::text) > 1000
            ) then
                return 'at most 1,000 bytes of text, numbers and booleans, under ASCII names other than CC and BCC';
            -- The first keep the promises, and the others would load or run code on the daemon's machine.
            elsif name = 'properties' and (
                entry.type in ('object', 'array', 'null')
                or entry.key !~ '^[a-z0-9._]+$'
                or entry.key ~ '(^|\.)(acks|idempotence|transactional|queuing|bootstrap|broker\.list|only\.error'
                    '|plugin|engine|providers|kinit|dummy)($|\.)'
            ) then
                return format('plain values of librdkafka''s properties, but not %L', entry.key);
            end if;
        end loop;
        return null;
    end if;
    return case
        when is_map then 'a JSON object of names and values'
        when name = 'secret' and (word ~ '^[A-Za-z0-9_-]{1,100}$') is not true
            then 'the name of a secret, in letters, digits, _ and -'
        when name = 'format' and (word in ('rowcast', 'cloudevents', 'debezium', 'dynamics')) is not true
            then 'rowcast, cloudevents, debezium or dynamics'
        when name = 'debezium' then rowcast._expected_debezium(value)
        when name = 'body' then rowcast._expected_body(word)
        when name = 'take_over' and (word ~ '^[a-z0-9_]{1,63}$') is not true then 'the name of a replication slot'
        when name = 'prefix' and (word ~ '^[A-Za-z0-9._-]{1,100}$') is not true
            then 'at most 100 letters, digits, _, . and -, such as acme.'
        when name = 'max_bytes' and (number between 1000 and 2e9) is not true
            then 'a number of bytes from 1000 to 2000000000'
        when name = 'bundle_by' and word is distinct from 'transaction' then 'transaction'
        when kind = 'custom' then null
        when name in ('exchange', 'queue', 'stream', 'address', 'event', 'content_type')
            and (octet_length(convert_to(word, 'UTF8')) between 1 and 255) is not true
            then 'a name of 1 to 255 bytes'
        when name in ('routing_key', 'topic', 'message_id', 'session_id') then rowcast._expected_template(name, word)
        when name = 'headers' and (
            jsonb_typeof(value) <> 'array'
            or jsonb_array_length(value) > 64
            or value @? 'strict $[*] ? (@.type() != "string" || @ == "CC" || @ == "BCC" || !(@ like_regex "^.{1,63}$"))'
        ) then 'a list of at most 64 names: category, event, legal_entity or a column (RabbitMQ reserves CC and BCC)'
        when name in ('partitions', 'parallel') and (number between 1 and 128) is not true
            then 'a whole number from 1 to 128'
        when name = 'exchange_type' and (word in ('topic', 'direct', 'fanout', 'headers')) is not true
            then 'topic, direct, fanout or headers'
        when name = 'priority' and (number <= 255) is not true then 'a whole number from 0 to 255'
        when name = 'expiration' and (number < 2 ^ 32) is not true then 'a whole number of milliseconds'
        when name = 'data_as' and (word in ('object', 'string')) is not true
            then 'object or string'
        when name = 'proxy' and (word ~ '^https?://([^:@/]+:\{secret\.[^}]+\}@)?[^@/\s]+/?$') is not true
            then 'a URL like http://proxy:3128, with any password as {secret.NAME}'
        when name in ('ca_file', 'cert_file', 'key_file') and (word like '/%') is not true
            then 'the absolute path of a PEM file on the daemon''s machine'
    end;
end $$;

create or replace function rowcast._check_options(caller regrole, url text, given jsonb, listens boolean)
returns void
language plpgsql stable as $$
declare
    kind constant rowcast._kinds := rowcast._kind(url);
    own constant text[] := case
        when listens then '{secret,queue,exchange,event,ca_file,cert_file,key_file}'
        else kind.options
    end;
    known constant text[] := own || array(select name from rowcast._setting_definitions where per_endpoint);
    required constant text := case when listens then 'queue' when kind.kind = 'amqp1' then 'address' end;
begin
    perform rowcast._refuse(
        format('there is no endpoint option %L', key),
        concat(rowcast._suggestion(key, known), 'The options are ', array_to_string(known, ', '), '.')
    )
    from jsonb_object_keys(given - known) key;
    perform rowcast._refuse(format('the endpoint option %s is wrong', key), format('Give %s.', expected))
    from jsonb_each(given), rowcast._expected(kind.kind, key, value) expected
    where key = any (own) and expected is not null;
    if listens and kind.kind <> 'amqp' then
        perform rowcast._refuse('a listener reads a RabbitMQ queue', 'Start the URL with amqp:// or amqps://.');
    elsif not given ? required then
        perform rowcast._refuse(
            format('the option %s is missing', required),
            case
                when listens then 'Name the queue to read.'
                else 'Name the queue or topic, as in /queues/orders for RabbitMQ 4, or orders for Service Bus.'
            end
        );
    elsif given ? 'key_file' and not given ? 'cert_file' then
        perform rowcast._refuse('key_file has no use without cert_file', 'Name the certificate''s file too.');
    elsif given ?| '{ca_file,cert_file}' and kind.scheme in ('amqp', 'amqp1', 'rabbitmq-stream', 'kafka') then
        perform rowcast._refuse(
            format('%s has no use without TLS', case when given ? 'ca_file' then 'ca_file' else 'cert_file' end),
            format(
                'Start the URL with %s%s://.',
                kind.scheme,
                case when kind.kind like 'amqp%' then 's' else '+tls' end
            )
        );
    elsif concat(url, given) ~ '\{secret\.(?![A-Za-z0-9_-]{1,100}\})' then
        perform rowcast._refuse(
            'a secret is referred to wrongly',
            'Write {secret.NAME}, with letters, digits, _ and - in the name.'
        );
    elsif not rowcast._holds(caller, 'manage_endpoints') and not kind.for_subscribers then
        perform rowcast._refuse(
            format('%s endpoints take the privilege manage_endpoints', kind.scheme),
            format('Yours can be %s.', (select string_agg(scheme, ', ') from rowcast._kinds where for_subscribers)),
            'insufficient_privilege'
        );
    elsif not rowcast._holds(caller, 'manage_endpoints')
        and (given ?| '{secret,ca_file,cert_file,take_over,proxy,endpoints_per_event}'
             or concat(url, given) ~ '\{secret\.')
    then
        perform rowcast._refuse(
            'secret, ca_file, cert_file, take_over, proxy and endpoints_per_event take the privilege manage_endpoints',
            'Put your own password in the URL.',
            'insufficient_privilege'
        );
    end if;
end $$;

-- Where a URL that _split_url has checked leads. Null for a kind without hosts.
create or replace function rowcast._server(url text)
returns jsonb
language plpgsql stable as $$
declare
    parts constant text[] := rowcast._url_parts(url);
begin
    return (
        select jsonb_build_object(
            'hosts', array(
                select jsonb_build_object('name', host[1], 'port', coalesce(host[2]::integer, port))
                from regexp_matches(parts[4], '(\[[^]]+\]|[^,:]+)(?::(\d+))?', 'g') host),
            'path', coalesce(parts[5], ''),
            'query', coalesce(parts[6], ''),
            'tls', tls)
        from (values
            ('amqp', 5672, false), ('amqps', 5671, true),
            ('rabbitmq-stream', 5552, false), ('rabbitmq-stream+tls', 5551, true),
            ('http', 80, false), ('https', 443, true), ('eventgrid', 443, true),
            ('amqp1', 5672, false), ('amqp1s', 5671, true), ('sb', 5671, true),
            ('kafka', 9092, false), ('kafka+tls', 9092, true)
        ) defaults (scheme, port, tls)
        where scheme = parts[1]);
end $$;

-- The first of a URL's hosts that a subscriber's endpoint may not reach. An entry without a port allows every port.
create or replace function rowcast._forbidden_host(url text)
returns text
language plpgsql stable as $$
declare
    allowed constant text[] := rowcast._list(
        coalesce((select value from rowcast._settings where name = 'allowed_hosts'), ''));
begin
    return (
        select name || ':' || port
        from jsonb_to_recordset(rowcast._server(url) -> 'hosts') hosts (name text, port integer)
        where not array[lower(name), lower(name) || ':' || port] && allowed
        limit 1);
end $$;
