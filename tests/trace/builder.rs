use tensorheap::trace::{OpTrace, Symbol, TraceBuilder};

use crate::assert_refused;
use crate::read_jsonl::written;

fn build<T>(
    shape: &[u64],
    program: impl FnOnce(&mut TraceBuilder, Symbol) -> T,
) -> tensorheap::Result<OpTrace> {
    let mut step = TraceBuilder::new();
    let x = step.argument("x", shape, "f32");
    program(&mut step, x);
    step.finish()
}

/// The peak of a program with one argument of 4,096 bytes.
fn peak<T>(program: impl FnOnce(&mut TraceBuilder, Symbol) -> T) -> u64 {
    let trace = build(&[32, 32], program).unwrap();
    let reread = OpTrace::read(written(&trace).as_bytes()).unwrap();
    assert_eq!(reread.estimate().peak_bytes(), trace.estimate().peak_bytes());
    trace.estimate().peak_bytes()
}

#[test]
fn what_shares_its_argument_costs_nothing_more() {
    assert_eq!(peak(|step, x| step.op_with("return", &[x], [])), 4096);
    assert_eq!(peak(|step, x| step.alias("identity", x)), 4096);
    assert_eq!(peak(|step, x| step.in_place("add_", x, &[x])), 4096);
    assert_eq!(peak(|step, x| step.view(x, &[1024])), 4096);
    assert_eq!(peak(|step, x| step.slice(x, 1, 4..20, 3)), 4096);
    assert_eq!(peak(|step, x| step.split(x, 0, &[10, 22])), 4096);
    assert_eq!(peak(|step, x| step.expand(x, &[100, 32, 32])), 4096);
    assert_eq!(peak(|step, x| (step.contiguous(x), step.cast(x, "float32"), step.to(x, "CPU"))), 4096);
}

#[test]
fn a_tensor_passed_twice_counts_once() {
    assert_eq!(peak(|step, x| step.elementwise("add", &[x, x])), 8192);
}

#[test]
fn contiguous_copies_only_what_is_not() {
    let after = |view: fn(&mut TraceBuilder, Symbol) -> Symbol| {
        peak(|step, x| {
            let view = view(step, x);
            step.contiguous(view)
        })
    };
    assert_eq!(after(|step, x| step.transpose(x, 0, 1)), 8192);
    assert_eq!(after(|step, x| step.slice(x, 0, 8..16, 1)), 4096);
    assert_eq!(after(|step, x| step.slice(x, 0, 8..9, 5)), 4096);
    assert_eq!(after(|step, x| step.slice(x, 1, 8..16, 1)), 4096 + 1024);
    assert_eq!(after(|step, x| step.expand(x, &[1, 32, 32])), 4096);
    assert_eq!(after(|step, x| step.expand(x, &[2, 32, 32])), 4096 + 8192);
}

#[test]
fn an_elementwise_result_keeps_its_inputs_order_in_memory() {
    let program = |step: &mut TraceBuilder, x| {
        let flipped = step.transpose(x, 0, 1);
        let result = step.elementwise("relu", &[flipped]);
        let back = step.transpose(result, 0, 1);
        (step.contiguous(back), step.contiguous(result))
    };
    assert_eq!(peak(program), 3 * 4096);
}

#[test]
fn a_layer_applied_100_times_counts_100_times() {
    let program = |step: &mut TraceBuilder, mut x| {
        let (weight, bias) =
            (step.argument("weight", &[1024, 1024], "f32"), step.argument("bias", &[1024], "f32"));
        (0..100).for_each(|_| x = step.op("linear", &[x, weight, bias], &[10240, 1024]));
    };
    assert_eq!(build(&[10240, 1024], program).unwrap().estimate().peak_bytes(), 4_240_445_440);
}

/// The offset of each element of a strided tensor, in logical order.
fn offsets(dims: &[(u64, u64)]) -> Vec<u64> {
    dims.iter().fold(vec![0], |all, &(extent, stride)| {
        all.iter().flat_map(|&at| (0..extent).map(move |i| at + i * stride)).collect()
    })
}

#[test]
fn a_reshape_copies_exactly_when_no_strides_reach_the_same_elements() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut copies = 0;
    for _ in 0..3000 {
        let mut step = TraceBuilder::new();
        let [a, b, c] = [0; 3].map(|_| random.u64(1..=6));
        let mut x = step.argument("x", &[a, b, c], "u8");
        let mut dims = vec![(random.u64(1..=2), 0), (a, b * c), (b, c), (c, 1)];
        x = step.expand(x, &[dims[0].0, a, b, c]);
        let (dim, other) = (random.usize(..4), random.usize(..4));
        let (end, stride) = (random.u64(1..=dims[dim].0), random.u64(1..=2));
        x = step.slice(x, dim, 0..end, stride);
        dims[dim] = (end.div_ceil(stride), dims[dim].1 * stride);
        x = step.transpose(x, dim, other);
        dims.swap(dim, other);

        // Twice, so that the strides that the first reshape gives are checked too.
        let mut elements = offsets(&dims);
        let mut expected = a * b * c;
        for _ in 0..2 {
            let (mut left, mut shape) = (elements.len() as u64, Vec::new());
            while left > 1 {
                let extent = random.choice((1..=left).filter(|d| left % d == 0).collect::<Vec<_>>()).unwrap();
                shape.push(extent);
                left /= extent;
            }
            x = step.reshape(x, &shape);
            let stride = |dim: usize| elements.get(shape[dim + 1..].iter().product::<u64>() as usize);
            let only_candidate: Vec<_> =
                (0..shape.len()).map(|dim| (shape[dim], *stride(dim).unwrap_or(&0))).collect();
            if offsets(&only_candidate) != elements {
                elements = (0..elements.len() as u64).collect();
                expected += elements.len() as u64;
                copies += 1;
            }
        }
        assert_eq!(step.finish().unwrap().estimate().peak_bytes(), expected, "{dims:?}");
    }
    assert!((500..2500).contains(&copies), "{copies}");
}

#[test]
fn the_first_mistake_is_returned_and_later_calls_do_no_harm() {
    let refused = |words, mistake: fn(&mut TraceBuilder, Symbol) -> Symbol| {
        let program = |step: &mut TraceBuilder, x| {
            let broken = mistake(step, x);
            let parts = step.split(broken, 0, &[1, 1]);
            (step.contiguous(parts[1]), step.cast(broken, "f16"), step.to(broken, "cuda"), step.del(&[x]))
        };
        assert_refused(build(&[4, 6], program), 2, words);
    };
    refused("no dimension 2", |step, x| step.transpose(x, 0, 2));
    refused("no order", |step, x| step.permute(x, &[0, 0]));
    refused("does not expand", |step, x| step.expand(x, &[8, 6]));
    refused("no slice", |step, x| step.slice(x, 0, 0..5, 1));
    refused("no slice", |step, x| step.slice(x, 0, 0..4, 0));
    refused("add up", |step, x| step.split(x, 0, &[u64::MAX, 5])[0]);
    refused("number of elements", |step, x| step.reshape(x, &[5, 5]));
    refused("overflows", |step, x| step.op("huge", &[x], &[u64::MAX, 2]));
    refused("not a dtype", |step, x| step.cast(x, "f33"));
    refused("defined twice", |step, _| step.argument("x", &[1], "f32"));
    refused("keyword", |step, x| step.op("argument", &[x], &[1]));
    refused("another builder", |step, _| step.alias("f", TraceBuilder::new().argument("y", &[1], "f32")));
    let no_view = |step: &mut TraceBuilder, x| {
        let flipped = step.transpose(x, 0, 1);
        step.view(flipped, &[24])
    };
    assert_refused(build(&[4, 6], no_view), 3, "would copy");
}
