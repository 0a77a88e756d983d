fn main() -> std::process::ExitCode {
    migfit::main()
}
