//! The figures that the allocator must keep on recorded workloads, and PyTorch's on the same.

use tensorheap::trace::AllocTrace;
use tensorheap::trace::pytorch::{self, Mode};

use crate::simulate::simulate;

/// Each trace, with the MiB that PyTorch's default and expandable modes reserve on it.
type Reference = (&'static str, [u64; 2]);

const EQUAL_STEPS: [Reference; 2] =
    [("benches/traces/cpu_gpt2_train", [2976, 2664]), ("benches/traces/cpu_resnet18_train", [628, 492])];
const CHANGING_STEPS: [Reference; 2] = [
    ("benches/traces/cpu_minilm_infer_varlen", [418, 382]),
    ("benches/traces/cpu_distilgpt2_generate", [410, 380]),
];
const GPU: [Reference; 8] = [
    ("../shared/traces/alloc/gpu_llama1b_finetune_varlen", [31690, 23506]),
    ("../shared/traces/alloc/gpu_llama1b_serve", [6840, 6548]),
    ("../shared/traces/gpu/transformer_train", [24000, 23546]),
    ("../shared/traces/gpu/transformer_small", [3976, 3874]),
    ("../shared/traces/gpu/finetune", [6192, 5642]),
    ("../shared/traces/gpu/ten_streams", [29424, 28868]),
    ("../shared/traces/gpu/octree_infer", [25744, 26402]),
    ("../shared/traces/gpu/octree_train", [19894, 15918]),
];

/// Opens a trace, on which the model must give PyTorch's figures.
fn open((path, reserved_mib): Reference) -> AllocTrace {
    let trace = AllocTrace::open(format!("{}/{path}.csv", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let modelled =
        [Mode::Default, Mode::Expandable].map(|mode| pytorch::replay(&trace, mode, None).peak_reserved_bytes);
    assert_eq!(modelled, reserved_mib.map(|mib| mib << 20), "{path}");
    trace
}

#[test]
fn equal_steps_settle_within_ten_and_below_pytorchs_expandable_mode() {
    for reference @ (path, [_, expandable_mib]) in EQUAL_STEPS {
        let report = simulate(&open(reference), None, 40).unwrap();
        assert!(report.last_driver_call_step <= 10 && report.host_waits == 0, "{path}: {report:?}");
        assert!(report.peak_reserved_bytes <= expandable_mib << 20, "{path}: {report:?}");
    }
}

#[test]
fn changing_steps_stay_below_pytorchs_expandable_mode() {
    for reference @ (path, [_, expandable_mib]) in CHANGING_STEPS {
        let report = simulate(&open(reference), None, 0).unwrap();
        assert!(report.peak_reserved_bytes <= expandable_mib << 20, "{path}: {report:?}");
    }
}

#[test]
#[ignore = "reads ../shared"]
fn gpu_traces_use_what_they_reserve_in_few_calls_and_fit_a_tight_limit() {
    /// To create and map the memory of each trace in handles of one page.
    const CALLS_BY_THE_PAGE: [f64; 8] =
        [28791.0, 11752.0, 23640.0, 3832.0, 5636.0, 37774.0, 62080.0, 22105.0];
    let (mut used, mut calls) = (Vec::new(), Vec::new());
    for (reference @ (path, _), by_the_page) in GPU.into_iter().zip(CALLS_BY_THE_PAGE) {
        let trace = open(reference);
        let report = simulate(&trace, None, 0).unwrap();
        assert_eq!(report.peak_requested_bytes, trace.peak_requested_bytes());
        assert_eq!(report.host_waits, 0, "{path}");
        used.push(report.peak_requested_bytes as f64 / report.peak_reserved_bytes as f64);
        calls.push(report.driver_calls as f64 / by_the_page);
        simulate(&trace, Some(report.peak_requested_bytes * 103 / 100), 0).expect(path);
    }
    assert!(used.iter().all(|&share| share >= 0.97) && used.iter().sum::<f64>() / 8.0 >= 0.99, "{used:?}");
    assert!(calls.iter().product::<f64>().powf(1.0 / 8.0) <= 0.25, "{calls:?}");
}
