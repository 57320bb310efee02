//! Chains of views, against ndarray.
#![no_main]

#[path = "../../tests/tensor/oracle.rs"]
mod oracle;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&rank, rest)) = input.split_first() else { return };
    let Some((lens, steps)) = rest.split_at_checked(usize::from(rank % 8)) else { return };
    // Mostly short axes, and some that span tiles.
    let len = |&byte: &u8| usize::from(if byte < 224 { byte % 7 } else { byte - 170 });
    let steps = steps.as_chunks().0;
    oracle::check(&lens.iter().map(len).collect::<Vec<_>>(), &steps[..steps.len().min(12)]);
});
