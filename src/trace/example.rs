//! Doc examples that start alike.

/// An example with a builder that has one argument, or a recorder.
macro_rules! example {
    (step: $($line:literal),+) => {
        example!(
            "let mut step = TraceBuilder::new();",
            "let x = step.argument(\"x\", &[2, 3], \"f32\"); // 24 bytes",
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
