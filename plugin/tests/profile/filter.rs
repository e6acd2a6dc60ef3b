//! A profile compiled by libseccomp as the runtimes compile it, and run as the kernel runs it.

use std::io::{Read, Seek};

use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::libc;
use serde_json::Value;

pub(crate) const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub(crate) const LOG: u32 = libc::SECCOMP_RET_LOG;
pub(crate) const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;

/// The kernel's `AUDIT_ARCH_*`. libseccomp builds for these on any machine.
pub(crate) const X86_64: u32 = 0xc000_003e;
pub(crate) const X86: u32 = 0x4000_0003;

pub(crate) struct Filter(Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub(crate) action: u32,
    /// The filter read no argument, so the kernel can cache an allow and skip the filter.
    pub(crate) constant: bool,
}

fn action(name: &Value, errno: &Value) -> ScmpAction {
    ScmpAction::from_str(name.as_str().unwrap(), Some(errno.as_i64().unwrap_or(1) as i32)).unwrap()
}

fn comparison(condition: &Value) -> ScmpArgCompare {
    let number = |name: &str| condition[name].as_u64().unwrap_or(0);
    let (op, datum) = match condition["op"].as_str().unwrap() {
        "SCMP_CMP_MASKED_EQ" => (ScmpCompareOp::MaskedEqual(number("value")), number("valueTwo")),
        other => (other.parse().unwrap(), number("value")),
    };
    ScmpArgCompare::new(number("index") as u32, op, datum)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Filter {
    /// `None` if libseccomp refuses the profile, so that its container could not start.
    pub(crate) fn compile(profile: &Value) -> Option<Self> {
        let default = action(&profile["defaultAction"], &profile["defaultErrnoRet"]);
        let mut context = ScmpFilterContext::new(default).unwrap();
        context.add_arch(ScmpArch::X8664).unwrap().add_arch(ScmpArch::X86).unwrap();
        for rule in list(&profile["syscalls"]) {
            let action = action(&rule["action"], &rule["errnoRet"]);
            let args = list(&rule["args"]);
            let comparisons: Vec<_> = args.iter().map(comparison).collect();
            let repeats = args.iter().any(|one| args.iter().filter(|other| other["index"] == one["index"]).count() > 1);
            let groups: Vec<_> = if repeats { comparisons.chunks(1).collect() } else { vec![&comparisons] };
            for name in list(&rule["names"]).iter().filter(|_| action != default) {
                let call = ScmpSyscall::from_name(name.as_str().unwrap()).unwrap();
                for group in &groups {
                    context.add_rule_conditional(action, call, group).ok()?;
                }
            }
        }
        let (mut file, mut program) = (tempfile::tempfile().unwrap(), Vec::new());
        context.export_bpf(&file).ok()?;
        file.rewind().and_then(|()| file.read_to_end(&mut program)).unwrap();
        Some(Self(program))
    }

    pub(crate) fn run(&self, arch: u32, number: u32, args: [u32; 4]) -> Outcome {
        self.run_wide(arch, number, args, [0; 4])
    }

    /// `high` has the upper halves of the arguments.
    pub(crate) fn run_wide(&self, arch: u32, number: u32, args: [u32; 4], high: [u32; 4]) -> Outcome {
        // `struct seccomp_data`, in words.
        let data =
            [number, arch, 0, 0, args[0], high[0], args[1], high[1], args[2], high[2], args[3], high[3], 0, 0, 0, 0];
        let (mut next, mut accumulator, mut constant) = (0, 0, true);
        loop {
            let step = &self.0[next * 8..][..8];
            let operand = u32::from_le_bytes(step[4..].try_into().unwrap());
            let jump = |taken| usize::from(if taken { step[2] } else { step[3] });
            next += 1;
            match step[0] {
                0x20 => (accumulator, constant) = (data[operand as usize / 4], constant && operand < 8),
                0x54 => accumulator &= operand,
                0x05 => next += operand as usize,
                0x15 => next += jump(accumulator == operand),
                0x25 => next += jump(accumulator > operand),
                0x35 => next += jump(accumulator >= operand),
                0x06 => return Outcome { action: operand, constant },
                other => panic!("libseccomp made the instruction {other:#x}, which this test does not know"),
            }
        }
    }
}
