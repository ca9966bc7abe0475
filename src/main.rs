mod allocator;

fn main() -> std::process::ExitCode {
    rollflow::cli::main()
}
