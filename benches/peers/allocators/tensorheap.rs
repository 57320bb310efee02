//! A suite of workloads on tensorheap.

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

fn main() -> std::process::ExitCode {
    harness::TRIM.get_or_init(|| tensorheap::trim);
    suite::main()
}
