//! A small assembler for seccomp filters.
//!
//! The filters need several actions in one program, including user notification, and a binary
//! search on the system call number. seccompiler provides neither.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, sock_filter,
};
use rustix::io::Errno;

const AUDIT_ARCH: u32 = cfg_select! {
    target_arch = "x86_64" => 0xc000_003e,
    all(target_arch = "aarch64", target_endian = "little") => 0xc000_00b7,
    _ => compile_error!("pinfold's Linux backend is for x86-64 and AArch64"),
};

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allow,
    Notify,
    /// Skips the system call, which appears to succeed.
    ReturnZero,
    Fail(Errno),
}

/// A comparison of masked bits in the low 32 bits of an argument, which is all that the kernel
/// reads of an `int`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ArgCondition {
    offset: u32,
    mask: u32,
    value: u32,
    equal: bool,
}

pub(crate) const fn arg(index: u32) -> ArgCondition {
    ArgCondition { offset: ARGS + 8 * index, mask: u32::MAX, value: 0, equal: true }
}

impl ArgCondition {
    pub(crate) const fn high_half(self) -> ArgCondition {
        ArgCondition { offset: self.offset + 4, ..self }
    }

    pub(crate) const fn bits(self, mask: i32) -> ArgCondition {
        ArgCondition { mask: mask as u32, ..self }
    }

    pub(crate) const fn is(self, value: i32) -> ArgCondition {
        ArgCondition { value: value as u32, ..self }
    }

    pub(crate) const fn is_not(self, value: i32) -> ArgCondition {
        ArgCondition { equal: false, ..self.is(value) }
    }

    pub(crate) const fn has_any(self, mask: i32) -> ArgCondition {
        self.bits(mask).is_not(0)
    }

    /// Evaluates the condition as the assembled filter does.
    pub(crate) fn matches(&self, args: &[u64; 6]) -> bool {
        let offset = self.offset - ARGS;
        let half = (args[offset as usize / 8] >> (offset % 8 * 8)) as u32;
        (half & self.mask == self.value) == self.equal
    }
}

/// The rules of each system call, in order. The first whose conditions all match applies, and the
/// default is to allow.
#[derive(Default)]
pub(crate) struct FilterBuilder(BTreeMap<u32, Vec<(Vec<ArgCondition>, Action)>>);

fn instruction(code: u32, k: u32, jt: usize, jf: usize) -> sock_filter {
    let to_offset =
        |jump: usize| u8::try_from(jump).expect("a conditional jump stays within one rule");
    sock_filter { code: code as u16, jt: to_offset(jt), jf: to_offset(jf), k }
}

fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_ABS, offset, 0, 0)
}

fn return_action(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::ReturnZero => libc::SECCOMP_RET_ERRNO,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno.raw_os_error() as u32,
    };
    instruction(BPF_RET, value, 0, 0)
}

impl FilterBuilder {
    pub(crate) fn add(
        &mut self,
        number: libc::c_long,
        conditions: &[ArgCondition],
        action: Action,
    ) {
        self.0.entry(number as u32).or_default().push((conditions.to_vec(), action));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// System calls numbered `first_unknown` or higher fail with `ENOSYS`. A system call of another
    /// architecture, whose numbers differ, kills the process.
    pub(crate) fn assemble(self, first_unknown: u32) -> Vec<sock_filter> {
        let mut code = vec![
            load(ARCH),
            instruction(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 1, 0),
            instruction(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0),
            load(NUMBER),
            instruction(BPF_JMP | BPF_JGE, first_unknown, 0, 1),
            return_action(Action::Fail(Errno::NOSYS)),
        ];
        let bodies: Vec<_> =
            self.0.iter().map(|(&number, rules)| (number, assemble_rules(rules))).collect();
        code.extend(assemble_search(&bodies));
        code
    }
}

fn assemble_search(syscalls: &[(u32, Vec<sock_filter>)]) -> Vec<sock_filter> {
    let mut code = Vec::new();
    if syscalls.len() <= 4 {
        for (number, body) in syscalls {
            code.push(instruction(BPF_JMP | BPF_JEQ, *number, 0, body.len()));
            code.extend(body);
        }
        code.push(return_action(Action::Allow));
        return code;
    }
    let (low, high) = syscalls.split_at(syscalls.len() / 2);
    let low = assemble_search(low);
    code.extend([
        instruction(BPF_JMP | BPF_JGE, high[0].0, 0, 1),
        instruction(BPF_JMP | BPF_JA, low.len() as u32, 0, 0),
    ]);
    code.extend(low);
    code.extend(assemble_search(high));
    code
}

fn assemble_rules(rules: &[(Vec<ArgCondition>, Action)]) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for (conditions, action) in rules {
        // Built in reverse, so that each condition's jump offset past the rule is known.
        let mut rule = vec![return_action(*action)];
        for condition in conditions.iter().rev() {
            let (if_equal, if_unequal) =
                if condition.equal { (0, rule.len()) } else { (rule.len(), 0) };
            rule.push(instruction(BPF_JMP | BPF_JEQ, condition.value, if_equal, if_unequal));
            rule.extend(
                (condition.mask != u32::MAX)
                    .then(|| instruction(BPF_ALU | BPF_AND, condition.mask, 0, 0)),
            );
            rule.push(load(condition.offset));
        }
        code.extend(rule.into_iter().rev());
        if conditions.is_empty() {
            return code;
        }
    }
    code.push(return_action(Action::Allow));
    code
}

/// Interprets `code` as the kernel does, and returns its `SECCOMP_RET_*` value.
#[cfg(any(test, fuzzing))]
pub(crate) fn evaluate(code: &[sock_filter], number: u32, args: [u64; 6]) -> u32 {
    let halves = args.into_iter().flat_map(|arg| [arg as u32, (arg >> 32) as u32]);
    let data: Vec<u32> = [number, AUDIT_ARCH, 0, 0].into_iter().chain(halves).collect();
    let (mut next, mut value) = (0, 0);
    while let Some(&sock_filter { code, jt, jf, k }) = code.get(next) {
        let branch = |is_true| usize::from(if is_true { jt } else { jf });
        match u32::from(code) {
            BPF_RET => return k,
            code if code == BPF_LD | BPF_ABS => value = data[k as usize / 4],
            code if code == BPF_ALU | BPF_AND => value &= k,
            code if code == BPF_JMP | BPF_JA => next += k as usize,
            code if code == BPF_JMP | BPF_JEQ => next += branch(value == k),
            _ => next += branch(value >= k),
        }
        next += 1;
    }
    libc::SECCOMP_RET_ALLOW
}
