fn main() -> std::process::ExitCode {
    mcp_agent::main()
}
