//! The suite with its live bytes counted.

#[global_allocator]
static HEAP: harness::Census = harness::Census;

fn main() -> std::process::ExitCode {
    workloads::main()
}
