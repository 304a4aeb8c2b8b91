fn main() -> std::process::ExitCode {
    mcp_bench::main()
}
