use tensorheap::trace::{AllocTrace, TraceBuilder};

#[test]
fn names_stay_plain_text() {
    let name = "<b>&\x1b\u{202e}\u{ffff}";
    let mut step = TraceBuilder::new();
    let x = step.argument(name, &[8], "u8");
    step.op(name, &[x], &[4]);
    let svg = step.finish().unwrap().estimate().plot(name).curve(name, [(0, 16)]).to_string();
    assert_eq!(svg.matches("&lt;b&gt;&amp;\\u{1b}\\u{202e}").count(), 5, "{svg}");
    assert!(!svg.contains("<b>") && svg.chars().all(|c| c == '\n' || c == '…' || (' '..='~').contains(&c)));
}

#[test]
fn a_long_trace_keeps_its_briefest_spike_in_a_small_file() {
    let size = |id| if id == 31_337 { 3 << 30 } else { id % 1000 };
    let rows: String = (0..50_000u64).map(|id| format!("alloc,{id},{}\nfree,{id},\n", size(id))).collect();
    let trace = AllocTrace::read(format!("event,id,bytes\n{rows}").as_bytes()).unwrap();
    let svg = trace.plot("spike").curve("other", [(5, 1 << 20), (usize::MAX, u64::MAX)]).to_string();
    for label in ["live, peak 3.00 GiB", "other, peak 1.00 MiB", "block 31337", "line 62676"] {
        assert!(svg.contains(label), "{label}");
    }
    assert!(svg.len() < 30_000);
}
