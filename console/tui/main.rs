fn main() -> std::process::ExitCode {
    mcp_tui::main()
}
