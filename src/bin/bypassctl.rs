//! The command line.

fn main() -> std::process::ExitCode {
    bypassd::ctl::main()
}
