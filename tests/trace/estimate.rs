use std::fs;

use serde_json::Value;
use tensorheap::trace::{OpTrace, Rule, TraceBuilder};

use crate::read_jsonl::written;
use crate::{assert_refused, shared};

/// A trace of byte vectors, from lines such as `view x > v:8=x` or `add x x > y:8@cuda`.
fn trace(lines: &[&str]) -> OpTrace {
    let output = |text: &str| {
        let (text, device) = text.split_once('@').map_or((text, None), |(text, device)| (text, Some(device)));
        let (text, base) = text.split_once('=').map_or((text, None), |(text, base)| (text, Some(base)));
        let (name, bytes) = text.split_once(':').unwrap();
        let shape = [bytes.parse::<u64>().unwrap()];
        serde_json::json!({ "name": name, "shape": shape, "dtype": "u8", "alias_of": base, "device": device })
    };
    let line = |line: &&str| {
        let (call, outputs) = line.split_once('>').unwrap_or((line, ""));
        let call: Vec<_> = call.split_whitespace().collect();
        let outputs: Vec<_> = outputs.split_whitespace().map(output).collect();
        format!("{}\n", serde_json::json!({ "op": call[0], "inputs": call[1..], "outputs": outputs }))
    };
    OpTrace::read(lines.iter().map(line).collect::<String>().as_bytes()).unwrap()
}

fn changes(trace: &OpTrace) -> Vec<i64> {
    trace.estimate().changes().map(|change| change.change_bytes).collect()
}

#[test]
fn a_storage_lives_until_its_last_name_goes() {
    let lines = ["make > x:100", "split x > a:60=x b:40=x", "del x a", "view b > c:999=b", "del b", "del c"];
    assert_eq!(changes(&trace(&lines)), [100, 0, 0, 0, 0, -100]);
    assert_eq!(changes(&trace(&["make > x:100 v:100=x", "del x v"])), [100, -100]);
}

#[test]
fn the_caller_holds_an_argument_until_it_clears_it() {
    assert_eq!(changes(&trace(&["argument > x:8", "del x", "clear x"])), [8, 0, -8]);
    assert_eq!(changes(&trace(&["argument > x:8", "clear x", "del x"])), [8, 0, -8]);
    let tied = ["argument > x:8", "argument > y:8=x", "del x y", "clear x", "clear y"];
    assert_eq!(changes(&trace(&tied)), [8, 0, 0, 0, -8]);
}

#[test]
fn only_alias_of_decides_whatever_the_operator_is_called() {
    let lines = ["argument > x:8", "view x > a:8", "relu_ x > b:8", "wait x > c:8", "clone x > d:8=x"];
    assert_eq!(changes(&trace(&lines)), [8, 8, 8, 8, 0]);
}

#[test]
fn the_peak_is_the_first_of_equals_and_lists_the_largest_first() {
    let trace = trace(&["argument > x:8", "f x > a:4 b:32", "del a", "g b > c:4", "del b c"]);
    let estimate = trace.estimate();
    assert_eq!((estimate.peak_bytes(), estimate.final_bytes()), (44, 8));
    assert_eq!(estimate.peak_operator().unwrap().line(), 2);
    assert_eq!(
        estimate.live_at_peak().iter().map(|tensor| tensor.name()).collect::<Vec<_>>(),
        ["b", "x", "a"]
    );
}

#[test]
fn devices_are_counted_apart_and_a_view_stays_on_its_storage() {
    let trace =
        trace(&["argument > x:8", "to x > y:32@CUDA", "view y > v:32=y", "to v > z:16@cuda:1", "del y v"]);
    let figures: Vec<_> =
        trace.estimates().iter().map(|e| (e.device(), e.peak_bytes(), e.final_bytes())).collect();
    assert_eq!(figures, [("cpu", 8, 8), ("cuda:0", 32, 0), ("cuda:1", 16, 16)]);
    assert_eq!(changes(&trace), [0, 32, 0, 0, -32]);
    assert!(trace.estimate_on("mps").unwrap_err().to_string().contains("\"cuda:1\""));
}

#[test]
fn a_trace_without_memory_has_no_peak() {
    for trace in [trace(&["sync"]), trace(&["make > x:0"]), TraceBuilder::new().finish().unwrap()] {
        let estimate = trace.estimate();
        assert_eq!((estimate.device(), estimate.peak_bytes()), ("cpu", 0));
        assert!(estimate.peak_operator().is_none() && estimate.live_at_peak().is_empty());
        assert_eq!(estimate.fit(0).unwrap().compute_ratio, 1.0);
        assert!(!estimate.plot("empty").to_string().contains("NaN"));
    }
}

#[test]
fn rules_change_what_an_operator_needs() {
    let base = trace(&["make > x:100@cuda", "f x > y:10@cuda v:5=x", "del x v", "del y"]);
    let under = |rule| changes(&base.with_rule("f", |_| rule).unwrap());
    assert_eq!(written(&base.with_rule("f", |_| Rule::AsTraced).unwrap()), written(&base));
    assert_eq!(under(Rule::Workspace(7)), [100, 17, -7, -100, -10]);
    assert_eq!(under(Rule::AliasOfInput(0)), [100, 0, 0, -100]);
    assert_eq!(under(Rule::Nothing), [100, 0, -100, 0]);
    assert!(written(&base.with_rule("f", |_| Rule::InPlace(0)).unwrap()).contains("\"mutates\":true"));

    let twice = base.with_rule("f", |_| Rule::Workspace(7)).unwrap().with_rule("f", |_| Rule::Workspace(3));
    assert_eq!(twice.unwrap().estimate().peak_bytes(), 120);
    assert_refused(base.with_rule("f", |_| Rule::AliasOfInput(1)), 2, "input 1");
    assert_refused(base.with_rule("f", |_| Rule::Workspace(u64::MAX)), 2, "1 PiB");
}

#[test]
fn a_value_changed_in_place_is_recomputed_with_its_change() {
    let mut step = TraceBuilder::new();
    let x = step.argument("x", &[1], "u8");
    let a = step.op("make", &[x], &[100]);
    step.cost_ns(1);
    let changed = step.in_place("scale", a, &[]);
    step.cost_ns(1000);
    let other = step.op("crowd", &[x], &[200]);
    step.cost_ns(0);
    step.del(&[other]);
    step.op("read", &[changed], &[1]);
    step.cost_ns(0);
    let fit = step.finish().unwrap().estimate().fit(250).unwrap();
    assert_eq!((fit.recomputations, fit.compute_ratio, fit.costs_from_bytes), (2, 2.0, false));
}

fn json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(shared(name)).unwrap()).unwrap()
}

#[test]
#[ignore = "reads ../shared"]
fn exact_at_every_line_of_pytorch_runs() {
    for name in ["ops/ops_mlp", "ops/ops_transformer"] {
        let (trace, truth) =
            (OpTrace::open(shared(&format!("{name}.jsonl"))).unwrap(), json(&format!("{name}.truth.json")));
        let estimate = trace.estimate();
        let live: Vec<_> = estimate.changes().map(|change| change.live_bytes).collect();
        let measured = truth["storage_bytes_after_line"].as_object().unwrap();
        assert!(measured.len() > 50);
        for (line, bytes) in measured {
            assert_eq!(*bytes, live[line.parse::<usize>().unwrap() - 1], "{name}:{line}");
        }
        assert_eq!(truth["storage_peak_bytes"], estimate.peak_bytes());
        assert_eq!(truth["storage_final_bytes"], estimate.final_bytes());
        assert_eq!(truth["storage_peak_line"], estimate.peak_operator().unwrap().line());
    }
}

#[test]
#[ignore = "reads ../shared"]
fn exact_on_thunders_programs() {
    let expected = json("thunder/expected.json");
    assert_eq!(expected.as_object().unwrap().len(), 10);
    for (name, expected) in expected.as_object().unwrap() {
        let trace = OpTrace::open(shared(&format!("thunder/{name}.jsonl"))).unwrap();
        assert_eq!(expected["peak_bytes"], trace.estimate().peak_bytes(), "{name}");
        assert_eq!(expected["final_bytes"], trace.estimate().final_bytes(), "{name}");
    }
}

#[test]
#[ignore = "reads ../shared"]
fn dtr_logs_have_their_published_peaks() {
    let peaks = [
        ("resnet32", 10_061_179_648),
        ("densenet121", 11_020_751_304),
        ("transformer", 9_864_405_384),
        ("lstm", 5_595_127_736),
    ];
    for (name, peak) in peaks {
        assert_eq!(
            OpTrace::open(shared(&format!("remat/{name}.jsonl"))).unwrap().estimate().peak_bytes(),
            peak
        );
    }
}
