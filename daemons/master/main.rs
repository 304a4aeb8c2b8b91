fn main() -> std::process::ExitCode {
    mcp_master::main()
}
