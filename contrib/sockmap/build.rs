//! Compiles the eBPF programs.

use std::env::var;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = if var("CARGO_CFG_TARGET_ENDIAN").as_deref() == Ok("big") { "bpfeb" } else { "bpfel" };
    let object = format!("{}/join.o", var("OUT_DIR").expect("cargo sets OUT_DIR"));
    // -g gives the type information by which the loader finds fields in the running kernel's structures.
    let flags = ["-O2", "-g", "-mcpu=v3", "-Wall", "-fdebug-compilation-dir=.", "-c", "bpf/join.c", "-o", &object];
    match Command::new(&clang).args(["-target", target]).args(flags).output() {
        Ok(done) if done.status.success() => {}
        Ok(done) => panic!("{clang} cannot compile bpf/join.c:\n{}", String::from_utf8_lossy(&done.stderr)),
        Err(error) => println!("cargo::error=cannot run {clang}: {error}; install clang, or name it in CLANG"),
    }
}
