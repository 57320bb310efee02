use std::path::Path;

use super::*;

/// Lines such as `relu x > y:100`, `argument > x:100`, `add_ y x > z=y` (written in place) and `del y`.
fn parse(program: &str) -> OpTrace {
    let line = |line: &str| {
        let (call, outputs) = line.split_once('>').unwrap_or((line, ""));
        let mut words = call.split_whitespace();
        let op = words.next().unwrap();
        let output = |word: &str| match (word.split_once(':'), word.split_once('=')) {
            (Some((name, bytes)), _) => {
                serde_json::json!({"name": name, "shape": [bytes.parse::<u64>().unwrap()], "dtype": "u8"})
            }
            (_, Some((name, base))) => serde_json::json!(
                {"name": name, "shape": [1], "dtype": "u8", "alias_of": base, "mutates": op.ends_with('_')}
            ),
            _ => panic!("{word} is no output"),
        };
        let outputs: Vec<_> = outputs.split_whitespace().map(output).collect();
        format!(
            "{}\n",
            serde_json::json!({"op": op, "inputs": words.collect::<Vec<_>>(), "outputs": outputs})
        )
    };
    OpTrace::read(program.split(';').map(line).collect::<String>().as_bytes()).unwrap()
}

fn fit(trace: &OpTrace, budget_bytes: u64) -> Result<Fit, Shortfall> {
    run(trace, 0, budget_bytes, &mut |_| {})
}

/// The peak with nothing evicted, from the lifetimes alone.
fn plain_peak(trace: &OpTrace) -> u64 {
    let live =
        |op| trace.storages.iter().filter(move |s| s.made_by <= op && op < s.freed_by).map(|s| s.bytes);
    (0..trace.len() as u32).map(|op| live(op).sum()).max().unwrap_or(0)
}

#[test]
fn an_evicted_value_is_recomputed_through_its_view() {
    let trace = parse("argument > x:10; f x > a:100; view a > v=a; del a; g x > b:100; del b; h v > c:10");
    let outcome = fit(&trace, 120).unwrap();
    assert_eq!((outcome.evictions, outcome.recomputations, outcome.peak_bytes), (1, 1, 120));
    assert_eq!(outcome.resident_bytes, [10, 110, 110, 110, 110, 10, 120]);
    assert!(outcome.costs_from_bytes);
    assert_eq!(outcome.compute_ratio, 1.0 + 110.0 / (110.0 + 110.0 + 11.0));
}

#[test]
fn a_shortfall_names_the_operator_and_its_need() {
    let shortfall = fit(&parse("argument > x:10; f x > a:50; g a > b:100"), 120).unwrap_err();
    assert_eq!((shortfall.op, shortfall.needed_bytes), (2, Some(160)));
}

#[test]
fn results_must_be_resident_at_the_end() {
    let shortfall = fit(&parse("argument > x:10; f x > a:100; g x > b:100"), 120).unwrap_err();
    assert_eq!((shortfall.op, shortfall.needed_bytes), (3, Some(210)));
}

#[test]
fn a_value_changed_in_place_replays_the_change_too() {
    let trace = parse("argument > x:10; f x > a:100; relu_ a > r=a; g x > b:200; del b; h a > c:10");
    assert_eq!(fit(&trace, 210).unwrap().recomputations, 2);
}

#[test]
fn an_overwritten_argument_is_not_used_to_recompute() {
    // `a` can come back only from a copy of the old `x`, which takes room.
    let trace = parse("argument > x:50; f x > a:100; add_ x > y=x; g y > b:100; del b; h a > c:1");
    assert!(fit(&trace, 199).is_err());
    assert_eq!(fit(&trace, 201).unwrap().recomputations, 1);
    assert_eq!(fit(&trace, 250).unwrap().recomputations, 0);
}

#[test]
fn a_cleared_argument_takes_room_only_if_recomputation_needs_it() {
    let trace = parse("argument > x:50; f x > a:100; del x; clear x; g > b:100; del b; h a > c:1");
    assert!(fit(&trace, 149).is_err());
    assert_eq!(fit(&trace, 151).unwrap().recomputations, 1);
    assert_eq!(fit(&trace, 200).unwrap().recomputations, 0);
}

#[test]
fn random_programs_fit_their_own_peak_for_free_and_never_exceed_a_budget() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut squeezed = 0;
    for _ in 0..300 {
        let (mut program, mut live) = (String::from("argument > t0:9"), vec![0]);
        for new in 1..40 {
            let (a, b) = (live[rng.usize(..live.len())], live[rng.usize(..live.len())]);
            let bytes = rng.u64(0..100);
            program += &match rng.u8(..10) {
                0 => format!("; argument > t{new}:{bytes}"),
                1 => format!("; view t{a} > t{new}=t{a}"),
                2 => format!("; add_ t{a} t{b} > t{new}=t{a}"),
                3 => format!("; norm_ t{a} t{b} > t{new}:{bytes} u{new}=t{a} v{new}=t{b}; del u{new} v{new}"),
                _ => format!("; f t{a} t{b} > t{new}:{bytes}"),
            };
            live.push(new);
            while live.len() > 1 && rng.u8(..40) < new as u8 / 2 + 8 {
                program += &format!("; del t{}", live.swap_remove(rng.usize(..live.len())));
            }
        }
        let trace = parse(&program);
        let peak = plain_peak(&trace);
        let whole = fit(&trace, peak).unwrap();
        assert_eq!((whole.peak_bytes, whole.compute_ratio), (peak, 1.0), "{program}");
        if let Ok(outcome) = fit(&trace, peak * 9 / 10) {
            assert!(outcome.peak_bytes <= peak * 9 / 10 && outcome.evictions > 0, "{program}");
            squeezed += 1;
        }
    }
    assert!(squeezed > 30, "{squeezed}");
}

#[test]
#[ignore = "reads ../shared"]
fn compute_is_no_worse_than_dtr_on_its_own_logs() {
    let table = [
        ("resnet32", 10_061_179_648_u64, [1.107, 1.179, 1.332]),
        ("densenet121", 11_020_751_304, [1.176, 1.426, 1.616]),
        ("transformer", 9_864_405_384, [1.058, 1.124, 1.545]),
        ("lstm", 5_595_127_736, [1.071, 1.365, 1.550]),
    ];
    let mut product = 1.0;
    for (name, peak, row) in table {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../shared/traces/remat/{name}.jsonl"));
        let trace = OpTrace::open(path).unwrap();
        assert_eq!(fit(&trace, u64::MAX).unwrap().peak_bytes, peak);
        for (percent, theirs) in [50, 30, 20].into_iter().zip(row) {
            let ours = fit(&trace, peak * percent / 100).unwrap().compute_ratio;
            println!("{name} at {percent}%: {ours:.3}, DTR {theirs:.3}");
            assert!(ours <= theirs + 0.02);
            product *= ours / theirs;
        }
    }
    println!("geometric mean: {:.3} of DTR's", product.powf(1.0 / 12.0));
    assert!(product < 1.0);
}
