-- A table with each built-in type plain, in an array and in a composite, and a procedure that fills it at random.
create function pick(variadic choices text[]) returns text language sql
return choices[1 + floor(random() * cardinality(choices))];

create function whole(magnitude numeric) returns text language sql
return trunc((random() * 2 - 1)::numeric * magnitude * random()::numeric ^ 8);

create function unsigned(most numeric) returns text language sql return abs(whole(most)::numeric);

create function fraction() returns text language sql return (random() - 0.5) * 10 ^ (random() * 40 - 20);

create function word() returns text language sql
return (select coalesce(string_agg(pick('a', 'é', '😀', ' ', ',', ';',
    '"', '''', '\', '{', '}', '(', ')', '[', '=', 'NULL',
                                        E'\n', E'\t', E'\x01', E'\u2028', n::text), ''), '')
        from generate_series(1, floor(random() * 6)::int) n);

create function moment() returns text language sql
return pick('infinity', '-infinity', (timestamp '2000-01-01' + (random() - 0.5) * interval '9000 years')::text,
            date_trunc('second', timestamp '2027-01-01' + random() * interval '50000 years')::text);

create function spot() returns text language sql return format('(%s,%s)', fraction(), fraction());

create function span(low text, high text) returns text language sql
return pick('empty', '(,)', format('["%s",)', low), format('("%s","%s"]', low, high));

create function document() returns text language sql
return pick('null', 'true', fraction(), to_json(word())::text,
            format(E'{\n%s: [%s, {}],\r\n"k": %s }', to_json(word()), whole(1e30), to_json(word())));

create table generators (name, expression) as select unnest(names::name[]), expression from (values
    ('{bool}', $$pick('t', 'f')$$),
    ('{int2}', 'whole(32767)'), ('{int4}', 'whole(2147483647)'), ('{int8}', 'whole(9223372036854775807)'),
    ('{float4,float8}', $$pick(fraction(), fraction(), whole(1e18), 'NaN', 'Infinity', '-Infinity')$$),
    ('{numeric}', $$pick(fraction(), whole(1e60) || '.10', 'NaN', 'Infinity', '-Infinity')$$),
    ('{money}', 'whole(1e15)'),
    ('{oid,xid,cid,xid8}', 'unsigned(4e9)'),
    ('{text,varchar,bpchar,name,refcursor}', 'word()'),
    ('{char}', $$pick('a', '"', '\', '', ' ')$$),
    ('{bytea}', $$convert_to(word(), 'UTF8')$$),
    ('{json,jsonb}', 'document()'),
    ('{jsonpath}', $$'$.a ? (@ == ' || to_json(word()) || ')'$$),
    ('{xml}', 'xmlelement(name a, replace(word(), chr(1), $$$$))'),
    ('{date,timestamp,timestamptz}', 'moment()'),
    ('{time}', $$time '00:00' + random() * interval '1 day'$$),
    ('{timetz}', $$time '00:00' + random() * interval '1 day' || pick('+00', '-03:30', '+14')$$),
    ('{interval}', $$format('%s months %s days %s ms', whole(1e4), whole(1e4), whole(1e9))$$),
    ('{uuid}', 'md5(word())'),
    ('{bit,varbit}', $$pick('0', '1')$$),
    ('{inet,cidr}', $$pick('10.0.0.0/8', '::1', '192.0.2.' || unsigned(255))$$),
    ('{macaddr,macaddr8}', 'left(md5(word()), 12)'),
    ('{point}', 'spot()'), ('{lseg,box}', $$spot() || ',' || spot()$$),
    ('{path,polygon}', $$concat_ws(',', spot(), spot(), spot())$$),
    ('{line}', $$format('{1,%s,%s}', fraction(), fraction())$$), ('{circle}', $$format('<%s,2.5>', spot())$$),
    ('{tsvector}', $$to_tsvector('simple', word())$$), ('{tsquery}', $$pick('a & !b', 'c:* <-> d')$$),
    ('{int2vector}', $$pick('', whole(32767) || ' 2')$$), ('{oidvector}', $$pick('', unsigned(4e9) || ' 2')$$),
    ('{tid}', $$format('(%s,1)', unsigned(1e6))$$), ('{pg_lsn}', $$'A/' || unsigned(1e7)$$),
    ('{pg_snapshot,txid_snapshot}', $$pick('10:20:', '10:20:11,15')$$),
    ('{aclitem}', $$pick('postgres=r/postgres', '=w/postgres')$$),
    ('{int4range,int8range,numrange}', $$span('-1', unsigned(1e6))$$),
    ('{daterange,tsrange,tstzrange}', $$span('0044-03-15 BC', '2027-01-02 03:04')$$),
    ('{int4multirange,int8multirange,nummultirange}', $$pick('{}', '{[1,2),[5,)}')$$),
    ('{datemultirange,tsmultirange,tstzmultirange}', $$'{' || span('0044-03-15 BC', '2027-01-02') || '}'$$),
    ('{regclass}', $$pick('pg_class', 'generators', 'rowcast.status')$$),
        ('{regtype}', $$pick('int', 'timestamptz[]')$$),
    ('{regproc}', $$'now'$$), ('{regprocedure}', $$'span(text, text)'$$), ('{regoper}', $$'||/'$$),
    ('{regoperator}', $$'+(int, int)'$$), ('{regconfig,regdictionary}', $$'simple'$$), ('{regcollation}', $$'"C"'$$),
    ('{regrole}', $$'postgres'$$), ('{regnamespace}', $$'public'$$)
) g (names, expression);

create view columns as
select name, format('pg_catalog.%I', name) as type,
       format('case when random() > 0.1 then (%s)::text::pg_catalog.%I end', expression, name) as value
from generators order by name;

do $$
begin
    execute (select format('create type everything as (%s)', string_agg(format('%I %s', name, type), ', '))
    from columns);
    execute (select format('create table samples (id int primary key, nested everything[], %s)',
                           string_agg(format('%I %s, %I %2$s[]', 'one_' || name, type, 'many_' || name), ', '))
                           from columns);
end $$;

create procedure fill(count int) language plpgsql as $$
begin
    execute (select format(
        'insert into samples select id, array[row(%s)::everything], %s from generate_series(1, $1) id',
        string_agg(value, ', '),
        string_agg(format('%s, case when id %% 2 = 0 and random() < 0.6 then array[%1$s, %1$s] end', value), ', '))
        from columns)
    using count;
end $$;
