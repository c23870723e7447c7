use serde_json::json;
use vramscope_report::Report;

const GIB: u64 = 1 << 30;

/// A run that ran out of memory, in which every piece of the user's text is hostile.
fn hostile() -> Report {
    let device = json!({
        "capacity": 22 * GIB, "context": GIB / 2, "load_allocated": 15 * GIB,
        "peak_allocated": 31 * GIB, "peak_reserved": 33 * GIB,
        "at_peak": {"parameters": 15 * GIB, "gradients": 0, "optimizer": 0, "activations": 13 * GIB,
                    "kv_cache": 2 * GIB, "other": GIB},
        "top_sites": [{"file": "tr\u{1b}[2Jain.py", "line": 41, "bytes": 13 * GIB,
                       "within": [{"file": "modeling.py", "line": 501, "bytes": 4 * GIB}]}],
    });
    serde_json::from_value(json!({
        "model": {"name": "=cmd|a,\"b\"", "class": "Llama", "parameters": 8_030_261_248u64},
        "workload": {"mode": "forward", "dtype": "bfloat16", "attention": "sdpa"},
        "gpu": {"name": "NVIDIA L4", "capacity": 22 * GIB, "count": 1},
        "versions": {"torch": "2.6.0"},
        "assumed": [{"name": "--dtype", "value": "bfloat16", "reason": "the config's"}],
        "runs": [{
            "batch": 8, "length": 2048, "verdict": "oom", "needed_at_least": 63 * GIB / 2,
            "devices": [device], "boundless": device,
            "ooms": [{"requested": 4 * GIB, "allocated": 20 * GIB, "cause": "full", "file": "a.py", "line": 3}],
            "caveats": [{"kind": "unknown_value", "message": "A stand-in.", "file": "a\nb.py", "line": 9}],
        }],
    }))
    .unwrap()
}

#[test]
fn the_terminal_answers_first_and_keeps_text_as_text() {
    let text = vramscope_render::terminal(&hostile(), false);
    assert!(!text.contains('\u{1b}'));
    insta::assert_snapshot!(text);
}

#[test]
fn csv_keeps_a_formula_as_text_and_leaves_the_unknown_empty() {
    let text = vramscope_render::csv(&hostile());
    let row = csv::Reader::from_reader(text.as_bytes()).records().next().unwrap().unwrap();
    assert_eq!(&row[0], "'=cmd|a,\"b\"");
    assert!(row.iter().any(str::is_empty));
}

#[test]
fn json_reads_back_whole() {
    let report = hostile();
    assert_eq!(serde_json::from_str::<Report>(&vramscope_render::json(&report)).unwrap(), report);
}

#[test]
fn times_read_back_to_the_last_digit() {
    let run = |n: u32| json!({"timing": {"eager": {"median": 1.0 / f64::from(n)}}});
    let report: Report =
        serde_json::from_value(json!({"runs": (1..500).map(run).collect::<Vec<_>>()})).unwrap();
    assert!(serde_json::from_str::<Report>(&vramscope_render::json(&report)).unwrap() == report);
}
