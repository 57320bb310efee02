//! Random programs, the same that the fuzzer explores.

use crate::script;

fn program(seed: u64, steps: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| rng.u8(..)).take(1 + 3 * steps).collect()
}

#[test]
fn random_programs_break_no_promise() {
    for seed in 0..200 {
        script::run(&program(seed, 300), 0..0);
    }
}

#[test]
fn failing_the_kth_call_leaks_nothing_for_every_k() {
    for seed in 0..8 {
        let mut program = program(seed, 50);
        // Large pages or none: small ones would only repeat each kind of call more often.
        program[0] &= !2;
        let calls = script::run(&program, 0..0);
        assert!(calls > 10);
        for k in 1..=calls {
            script::run(&program, k..k + 1 + k % 2);
        }
    }
}
