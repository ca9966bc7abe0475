mod allocator;

fn main() -> std::process::ExitCode {
    allocator::configure();
    rollflow::cli::main()
}
