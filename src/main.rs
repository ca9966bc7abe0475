/// The system allocator hands large blocks back at once, and faulting them in again for every
/// activation costs a tenth of a step.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    rollflow::cli::main()
}
