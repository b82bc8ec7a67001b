alter table rowcast._activations add matching_before jsonb, add conditions_before jsonb not null default '[]';

alter table rowcast._entities
    -- Null if all are, and then so is a new one.
    add included_columns name[],
    -- Each column's mask. A renamed one leaves its mask on its former name too, for a new column that takes it.
    add masked_columns jsonb not null default '{}';
-- Like `fields`, with the mask of each.
alter table rowcast._concealed add masks jsonb, alter fields drop not null;
alter table rowcast._leadership add has_mask_secret boolean not null default false;

-- Rows whose events lose their values, until none is left that has any.
create table rowcast._erasures (
    id        bigint generated always as identity primary key,
    entity_id bigint not null,
    key       text[] not null,
    -- What each of its columns' types overlooks in comparing values.
    foldings  text[] not null,
    -- The last number of the erasing transaction, once the daemon has read that.
    through   bigint
);

-- Values of a key that is hashed, on their way to the daemon and back.
create table rowcast._key_lookups (
    id       bigint generated always as identity primary key,
    asked_by regrole not null,
    asked_at timestamptz not null default now(),
    plain    text[],
    hashed   text[]
);

-- Blocks of changes, in the order of their numbers. src/store/trace.rs describes their format.
create table rowcast._trace (
    last_number  bigint primary key,
    first_number bigint not null,
    stored_at    timestamptz not null default now(),
    format       smallint not null,
    keys         bytea not null,
    correlations bytea,
    details      bytea not null,
    forms        jsonb not null
) with (autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_scale_factor = 0.02);
-- Hashes do not compress.
alter table rowcast._trace alter keys set storage external;

-- What became of a lane's events, where that is not that its endpoint confirmed them. A later row overrides an earlier.
create table rowcast._fates (
    id          bigint generated always as identity primary key,
    endpoint_id bigint not null,
    entity_id   bigint not null,
    stored_at   timestamptz not null default now(),
    outcome     text not null,
    detail      text,
    span        int8range not null,
    numbers     int8multirange not null
) with (autovacuum_vacuum_scale_factor = 0.02);
alter table rowcast._usage add trace bigint not null default 0;

do $$
begin
    alter table rowcast._trace
        alter correlations set compression lz4, alter details set compression lz4, alter forms set compression lz4;
    alter table rowcast._fates alter numbers set compression lz4;
exception when feature_not_supported then
    null;
end $$;

-- An activation of all tables whose names match.
create table rowcast._patterns (
    id              bigint generated always as identity primary key,
    pattern         text not null,
    endpoint_id     bigint not null references rowcast._endpoints,
    -- On whose rights its tables join. Null for the installer.
    owner           regrole,
    active          boolean not null,
    excluding       text[] not null,
    events          text[] not null,
    legal_entity    text,
    matching        jsonb,
    matching_before jsonb,
    watch           text[],
    unique (pattern, endpoint_id)
);

-- The lanes whose activations are a pattern's.
create table rowcast._pattern_lanes (
    entity_id   bigint references rowcast._entities,
    endpoint_id bigint,
    pattern_id  bigint not null references rowcast._patterns on delete cascade,
    primary key (entity_id, endpoint_id)
);

-- Tables that match and cannot join. Each is tried again when its digest is another.
create table rowcast._left_out (
    pattern_id bigint references rowcast._patterns on delete cascade,
    relation   oid,
    cause      text not null,
    digest     text,
    primary key (pattern_id, relation)
);

-- Gives each entity that matches a limit of its own.
create table rowcast._limit_patterns (
    id          bigint generated always as identity primary key,
    pattern     text not null,
    endpoint_id bigint references rowcast._endpoints,
    per         interval not null,
    events      bigint not null,
    mode        text not null,
    unique nulls not distinct (pattern, endpoint_id, per)
);
alter table rowcast._limits add pattern_id bigint references rowcast._limit_patterns on delete cascade;
