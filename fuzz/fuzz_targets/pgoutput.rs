//! Messages, split at the byte 0xFE, through the decoder and on through capture.
#![no_main]

use rowcast::capture::Capture;
use rowcast::model::{Captured, PrivateTables};
use rowcast::store::Description;
use rowcast::wal::pgoutput;

const ROUTING: &str = r#"{"entity_id": 1, "table": 1, "name": "s.t", "category": "s", "source": "d", "key": ["id"],
    "columns": [{"name": "id", "type_oid": 23, "generated": false, "excluded": false},
                {"name": "w", "type_oid": 25, "generated": false, "excluded": true}],
    "pinned": [{"version": 1, "fields": [{"name": "a", "column": "id", "type_oid": 23}]}], "legal_entity_column": "v", "routes": [
    {"endpoint_id": 0, "event": "updated", "version": 1, "watch": ["v"], "conditions": [{"column": "id", "bounds": [["gt", "0"]]}]},
    {"endpoint_id": 1, "event": "created"}, {"endpoint_id": 1, "event": "updated"}, {"endpoint_id": 1, "event": "truncated"},
    {"endpoint_id": 2, "event": "deleted", "legal_entity": "a"}, {"endpoint_id": 2, "event": "created", "legal_entity": "a"}]}"#;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let private_tables = PrivateTables { switches: 2, signals: 3 };
    let mut capture = Capture::new(Default::default(), private_tables, vec![serde_json::from_str(ROUTING).unwrap()]);
    for message in
        input.split(|&byte| byte == 0xFE).filter_map(|bytes| pgoutput::decode(bytes, &Default::default()).ok())
    {
        if let Some((table, _)) = capture.needed_description(&message) {
            capture.set_description(table, &Description::default());
        }
        let _ = capture.apply(message, &Default::default(), &mut Captured::default());
    }
});
