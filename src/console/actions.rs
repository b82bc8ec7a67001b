//! What the console's buttons and downloads call. `{name}` in a statement is that field of the form.

use super::{Fields, explain};
use crate::store::api::Api;

const CHOSEN_ERRORS: &str = "from rowcast.errors where (id = {id}::bigint) is not false and (endpoint = {endpoint}) is not false \
    and rowcast._mentions({search}, cause, event) order by id";
const TICKED_EVENTS: &str =
    "array(select substr(key, 7) from jsonb_object_keys($1::jsonb) key where key like 'event.%')";

/// The button's value, the call, and what is said afterwards. `#` there is what the call returned.
const ACTIONS: [(&str, &str, &str); 23] = [
    (
        "activate",
        "activate({entity}, {endpoint}, TICKED_EVENTS, {legal_entity}, {matching}::jsonb, rowcast._list({watch}), {version})",
        "Activated.",
    ),
    (
        "reactivate",
        "activate(entity, endpoint, array[{word}], legal_entity, matching, watch::text[], version, matching_before) from rowcast.activations \
         where (event, endpoint, legal_entity) is not distinct from (concat({entity}, '.', {word}), {endpoint}, {legal_entity})",
        "Activated.",
    ),
    (
        "deactivate",
        "deactivate({entity}, {endpoint}, array[{word}], {legal_entity}, exactly => true)",
        "Activations deactivated: #",
    ),
    (
        "remove_activation",
        "remove_activation({entity}, {endpoint}, array[{word}], {legal_entity}, exactly => true)",
        "Activations removed: #",
    ),
    (
        "add_endpoint",
        "add_endpoint({name}, {url}, jsonb_strip_nulls(jsonb_build_object('secret', {secret}, 'queue', {queue}, 'format', {format})) \
         || coalesce({options}::jsonb, '{}'))",
        "Saved the endpoint.",
    ),
    ("pause_endpoint", "pause_endpoint({endpoint})", "Paused. Its events wait."),
    ("resume_endpoint", "resume_endpoint({endpoint})", "Resumed."),
    ("remove_endpoint", "remove_endpoint({endpoint})", "Removed the endpoint."),
    ("set_limit", "set_limit({events}::bigint, {per}::interval, {entity}, {endpoint}, {mode})", "Set the limit."),
    ("remove_limit", "remove_limit({per}::interval, {entity}, {endpoint})", "Removed the limit."),
    ("resend", "resend(array(select id CHOSEN_ERRORS), {to})", "Events queued to be resent: #"),
    ("discard", "discard(array(select id CHOSEN_ERRORS))", "Events discarded: #"),
    ("backfill", "backfill({entity}, {endpoint}, {legal_entity}, {matching}::jsonb)", "Started backfill #."),
    ("pause_backfill", "pause_backfill({id}::bigint)", "Paused the backfill."),
    ("resume_backfill", "resume_backfill({id}::bigint)", "Resumed the backfill."),
    ("cancel_backfill", "cancel_backfill({id}::bigint)", "Cancelled the backfill."),
    ("grant", "grant_privilege({role}, {privilege})", "Granted."),
    ("revoke", "revoke_privilege({role}, {privilege})", "Revoked."),
    ("assign", "assign_event({event}, {role}, rowcast._list({legal_entities}))", "Assigned."),
    ("unassign", "unassign_event({event}, {role})", "Unassigned."),
    ("set_setting", "set_setting({name}, {value}, {endpoint})", "Saved the setting."),
    ("reset_setting", "set_setting({name}, null::text, {endpoint})", "Reset the setting."),
    ("remove_listener", "remove_listener({endpoint})", "Removed the listener."),
];

/// Makes each `{name}` read that field of the statement's one parameter, so that no user's text is ever in it.
pub fn with_fields(statement: &str) -> String {
    let statement = statement.replace("CHOSEN_ERRORS", CHOSEN_ERRORS).replace("TICKED_EVENTS", TICKED_EVENTS);
    let is_name = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    let piece = |piece: &str| match piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{')) {
        Some((text, name)) if is_name(name) => format!("{text}($1::jsonb ->> '{name}')"),
        _ => piece.into(),
    };
    statement.split_inclusive('}').map(piece).collect()
}

/// What to tell the user, either way.
pub async fn perform(api: &Api, form: &Fields) -> Result<String, String> {
    let field = |name| form.get(name).map_or("", String::as_str);
    if field("action") == "test_endpoint" {
        return match api.test_endpoint(field("endpoint"), None, None).await.map_err(|error| explain(&error))? {
            Some(cause) => Err(format!("The test event is not delivered: {cause}")),
            None => Ok("The endpoint confirmed the test event.".into()),
        };
    }
    let (_, call, done) =
        ACTIONS.iter().find(|action| action.0 == field("action")).ok_or("There is no such action.")?;
    let statement = with_fields(&format!("select result::text from (select rowcast.{call}) called (result)"));
    let form = serde_json::to_string(form).map_err(|error| error.to_string())?;
    let result: Option<String> = api.value(&statement, &[Some(&form)]).await.map_err(|error| explain(&error))?;
    Ok(done.replace('#', &result.unwrap_or_default()))
}

/// A query for the lines of a file.
pub fn download(name: &str) -> Option<String> {
    Some(with_fields(match name {
        "errors.jsonl" => "select payload::text CHOSEN_ERRORS",
        "schema.json" => "select jsonb_pretty(rowcast.event_schema({event}, {version}))",
        "asyncapi.json" => "select jsonb_pretty(rowcast.asyncapi())",
        _ => return None,
    }))
}
