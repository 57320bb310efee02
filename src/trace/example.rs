//! Doc examples that start alike.

/// An example with a builder that has one argument, a trace of operators, a trace of allocations, or a recorder.
macro_rules! example {
    (step: $($line:literal),+) => {
        example!(
            "let mut step = TraceBuilder::new();",
            "let x = step.argument(\"x\", &[2, 3], \"f32\"); // 24 bytes",
            $($line),+
        )
    };
    (operators: $($line:literal),+) => {
        example!(
            step: "let y = step.elementwise(\"relu\", &[x]);",
            "step.del(&[y]);",
            "let trace = step.finish()?;",
            $($line),+
        )
    };
    (relu: $($line:literal),+) => {
        example!(operators: "let relu = trace.operators().nth(1).unwrap();", $($line),+)
    };
    (output: $($line:literal),+) => {
        example!(operators: "let y = trace.operators().flat_map(Operator::outputs).last().unwrap();", $($line),+)
    };
    (allocations: $($line:literal),+) => {
        example!(
            "let csv = \"event,id,bytes\\nstep,,\\nalloc,0,100\\nfree,0,\\nalloc,1,50\\n\";",
            "let trace = AllocTrace::read(csv.as_bytes())?;",
            $($line),+
        )
    };
    (recorder: $($line:literal),+) => {
        example!(
            "# use tensorheap::{TensorHeap, allocator_api2::boxed::Box};",
            "let recorder = Recorder::new(TensorHeap);",
            $($line),+
        )
    };
    ($($line:literal),+) => {
        concat!("\n```\n# use tensorheap::trace::*;\n", $($line, "\n",)+ "# Ok::<(), tensorheap::Error>(())\n```")
    };
}
pub(super) use example;
