//! A suite of workloads on mimalloc.

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

fn main() -> std::process::ExitCode {
    harness::TRIM.get_or_init(|| || mi_collect(true));
    suite::main()
}
