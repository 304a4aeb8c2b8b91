fn main() -> std::process::ExitCode {
    mcp_proxy::main()
}
